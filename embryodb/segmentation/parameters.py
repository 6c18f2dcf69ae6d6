"""The tuned constants of segmentation, set on the training images of dsb2018 and bbbc050 and on simulated ones.

Pixels are those of the working grid, on which objects have their usual diameter. A model's own thresholds are in
its `Design`, and training chooses them on held-out images. `recipes.segmentation_parameters` cross-validates the main
ones of size, clustering and the classical detector.
"""

import numpy as np

# Object size and zoom.
LEAST_DIAMETER = np.array([2.5, 5.0, 5.0])  # voxels of the image, as Z, Y, X
SPECK_DIAMETER = 3.5  # pixels of the image, below which an object says nothing of the size of nuclei
SIZE_TOLERANCE = 1.6  # the factor by which an object may be shown off its usual size
ZOOM_TOLERANCE = 1.2  # a zoom within this factor of 1 is not worth resampling for
ZOOM_CONVERGED = 1.35  # a trial stands if the sizes that it finds ask for a zoom within this factor
ZOOM_TRIALS = 3
NEARBY_FRAMES = 8  # that start from the zoom of the first of them
VARIOGRAM_DROP = 0.9  # the share of its peak below which the scaled variogram has levelled off
DIAMETER_PER_RANGE = 1.2  # an object's diameter over the range of the variogram
WIDEST_OBJECT = 0.4  # of the image's side; a longer range is uneven illumination

# Clustering.
BANDWIDTH = 0.2  # diameters, where the network's output is 0
FARTHEST = 2.5  # bandwidths, beyond which a pixel joins no centre
MOST_OVERLAP = 0.3  # the IoU of two proposals that are both kept
FEATURE_DISTANCE = {"discriminative": 1.5, "cosine": 0.7}  # the most between the features of one object
CORE_PROBABILITY = {"classes": 0.2, "three-class": 0.5}  # of the inner class; the tip class takes from it
USUAL_CONFIDENCE = 0.6  # the quantile of a frame's confidences that `Design.relative` is a share of

# Over-segmentation.
OVERSEGMENT_REACH = 0.7  # in place of `Design.reach`
OVERSEGMENT_CORE = 0.85  # in place of `CORE_PROBABILITY`
OVERSEGMENT_SHARE = 0.5  # of the least confidence, and of `FEATURE_DISTANCE`
LEAST_PIECE = 0.15  # of an object's largest piece

# Linking the objects of planes. Costs are in units of 1 - IoU.
PLANE_REACH = 2  # planes; a link may skip one in which the object was missed
SKIP_COST = 0.9
END_COST = 0.7

# Tiles.
HALO = {2: 2.4, 3: 1.6}  # diameters, by dimensions

# The classical detector. Intensities are in the normalised range.
SMOOTHING = {2: 1.1, 3: 0.8}  # pixels
PEAK_BLURS = (0.1, 0.2)  # diameters: for a nucleus's height, and for how much blur lowers it
PEAK_WINDOW = 0.8  # diameters
EDGE_LEVEL = 0.25  # of the brightest place nearby, at which a nucleus ends
BLUR_CORRECTION = 0.5  # of what blurring takes off a peak is added, as blur makes small nuclei too wide
FAINTEST = 0.08
BRIGHTEST = 4
NOISE_QUANTILE = 0.1  # of all heights, which is background even in a crowd
NOISE_MULTIPLE = 4.5  # of that quantile, which a nucleus must exceed
BACKGROUND_WIDTH = 3  # diameters; anything wider is background
BACKGROUND_SLOPE = 0.5  # of the background's own rise nearby, which a nucleus must exceed too
SEPARATION = 0.22  # diameters: the least distance between two centres
CLASSICAL_SMALLEST = {2: 25, 3: 35}  # pixels in an object, by dimensions
CLASSICAL_CONFIDENCE = 0.25  # the least of an object that is kept

# Augmentation. A pair is the range of a uniform draw, and a field is smooth noise of unit variance.
NEAR_OBJECT = 0.85  # the share of crops that are placed on one
CROP_JITTER = 0.4  # of a crop's side: how far that object may lie from its centre
CROP_INSIDE = 0.75  # of the way from a crop's centre to its edge lies inside the image
AXIS_STRETCH = (0.8, 0.3, 0.3)  # along Z, Y and X, as shares of the SD of the common log zoom
GAMMA_CHANCE, GAMMA_SD = 0.3, 0.25  # of the log exponent
TEXTURE_CHANCE, TEXTURE_SD, TEXTURE_GRAIN = 0.2, (0, 0.4), (2, 6)  # of a field of log gain; pixels
BLUR_CHANCE, BLUR_SD, BLUR_ANISOTROPY = 0.15, (0.4, 1.2), (1, 1.8)  # pixels; the factor along Z
BLUR_REACH = 2.5  # SDs, at which the kernel is cut off
SHADING_CHANCE, SHADING_SD, SHADING_GRAIN = 0.3, 0.3, 40  # of a field of log gain; pixels
HAZE_CHANCE, HAZE_LEVEL = 0.3, (0, 0.3)  # of an added background, in the normalised range
HAZE_VARIATION, HAZE_GRAIN = 0.35, (40, 150)  # as a share of its level; pixels
NOISE_CHANCE, NOISE_GRAIN = 0.3, (0, 2.5)  # pixels; a draw below 1 gives white noise
NOISE_SD, NOISE_OFFSET = 0.2, (0.05, 0.5)  # the most shot noise at intensity 1; the intensity of read noise
GAIN_SD = 0.35  # of the log gain of a whole crop

# Losses. A weight is relative to the Lovász loss.
PIXEL_WEIGHT = 3  # of the losses over all pixels: classes, foreground and the background's seediness
COSINE_WEIGHT = 3
BANDWIDTH_PRIOR_WEIGHT = 0.2
OFFSET_SOFTENING = 0.25  # square pixels, which make the direct loss on offsets smooth at 0
PULL_MARGIN, PUSH_MARGIN, NORM_WEIGHT = 0.5, 3, 0.001  # as in De Brabandere et al. (2017)

# The optimiser.
WEIGHT_DECAY = 0.05
GRADIENT_NORM = 2.0  # to which a larger one is clipped
MOMENTUM, SQUARE_MOMENTUM = 0.9, 0.99  # Adam's two betas; Muon shares the first
MUON_STEP = 0.2  # the root mean square of an update, which then matches Adam's
RATE_DECAY = 0.7  # the last share of the steps, over which the learning rate falls to 0
SETTLING = 0.25  # the last share of the steps, in which batch norms are fixed
