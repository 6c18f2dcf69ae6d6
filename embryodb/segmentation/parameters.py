"""The tuned constants of segmentation, set on the training images of dsb2018 and bbbc050 and on simulated ones.

Pixels are those of the working grid, on which objects have their usual diameter. A model's own thresholds are in
its `Design`, and training chooses them on held-out images.
"""

import numpy as np

# Object size and zoom.
LEAST_DIAMETER = np.array([2.5, 5.0, 5.0])  # voxels of the image, as Z, Y, X
SPECK_DIAMETER = 3.5  # pixels of the image, below which an object says nothing of the size of nuclei
SIZE_TOLERANCE = 1.6  # the factor by which an object may be shown off its usual size
ZOOM_TOLERANCE = 1.2  # a zoom within this factor of 1 is not worth resampling for
ZOOM_CONVERGED = (
    1.35  # a trial stands if the sizes that it finds ask for a zoom within this factor of its own
)
ZOOM_TRIALS = 3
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
INTENSITY_WEIGHT = 0.3  # beside shape, in parting nuclei
PLATEAU = 0.015  # diameters; a dip this shallow parts nothing
SEPARATION = 0.22  # diameters: the least distance between two centres
