"""The tracker's constants. Lengths are in spacings of the nuclei, and times in frames, unless a unit is given.

`recipes/tracking_parameters.py` chooses those of the search by cross-validation. The rest were set on the training
movies of `recipes/tracking_model.py`, except where a comment says otherwise.
"""

TINY = 1e-9  # keeps a division finite
TINIER = 1e-12

# Features and motion. The networks of every model file were trained on these values: changing one needs retraining.
NEIGHBOURS = 8  # that describe a nucleus's surroundings
STRAIN_NEIGHBOURS = 5  # whose distances a move should keep
ISOLATED_QUANTILE = 0.99  # of all spacings, for a nucleus that is alone in its frame
CONFIDENT = 0.98  # the probability from which a link is taken as settled
LINK_THRESHOLD = 0.4  # the probability from which a link enters the next round's estimate
NEGLIGIBLE = 0.02  # the probability of an event that adds nothing to that
AMBIGUITY_PENALTY = 0.9  # of a first link's probability, if the second nearest nucleus is as near
# Floors, added before a logarithm or a division.
DISTANCE_FLOOR, MOVE_FLOOR, SISTER_FLOOR, NOISE_FLOOR = 0.05, 0.03, 0.02, 0.01
AREA_FLOOR = 1e-3  # square spacings
RESIDUAL_FLOOR, STRAIN_FLOOR = 0.3, 0.2  # in units of the local noise
SIZE_NOISE_FLOOR, SURPRISE_FLOOR = 0.01, 0.5  # log volume; in units of that noise
ERROR_FLOOR, COMPETITION_FLOOR, TURN_FLOOR = 1e-3, 0.02, 0.01  # shares
ASYMMETRY_FLOOR, OVERLAP_FLOOR = 0.02, 0.1  # shares
MOVIE_RATE_FLOOR, SLOW_RATE_FLOOR, FAST_RATE_FLOOR = 3e-4, 2e-3, 5e-3  # events per nucleus
WEIGHT_FLOOR = 0.1  # neighbours
# Ranges to which features are clipped.
DISTANCE_RANGE, NEAR_LIMIT, OVERLAP_LIMIT = (0.05, 3), 1.5, 1.5
LOG_RATIO_RANGE, PHASE_RANGE, LOG_AGE_LIMIT = (-1.5, 1.5), (-2, 1), 4
# Moving averages: the window's decay length in frames, and the weight in nuclei of the whole movie's mean.
SPEED_WINDOW, NOISE_WINDOW, GROWTH_WINDOW, NEIGHBOUR_GROWTH_WINDOW = (0.5, 2), (0.4, 2), (0.2, 20), (0.3, 2)
BREAK_RATE_WINDOW, DIVISION_RATE_WINDOW, FAST_RATE_WINDOW = (1.5, 20), (3, 20), (0.3, 40)
# Priors: values where a movie has too few of its own, and weights in nuclei.
DEFAULT_NOISE, DEFAULT_SIZE_NOISE, DEFAULT_LOG_SISTER_DISTANCE = 0.3, 0.1, -0.2
FLOW_PRIOR, NOISE_PRIOR, VOLUME_PRIOR, GROWTH_PRIOR, ISOTROPY_PRIOR = 0.7, 3, 0.01, 2, 20
AFFINE_RIDGE = (2, 2, 2, 1)  # of the linear part along x, y and z, and of the shift
LEAST_ISOTROPY = 0.02  # the identity's share of the residuals' covariance
CAUCHY_SCALE = 3  # in usual residuals, for robust weights
SOFTMIN_SHARPNESS = 3  # of the competition between links
HISTORY_DECAY = 0.6  # per frame, of the mean size along a track
LONGEST_ADVECTION = 8

PACKED = 0.45  # the radius of masks from which they fill the space, and their overlaps are features
OVERLAP_SAMPLES = 6  # voxels along a mask's radius that are enough to measure those

# Drift correction.
DRIFT_SAMPLE = 48  # nuclei of each frame
DRIFT_SUSPECTED = 0.3  # the mean distance to the next frame's nearest nucleus from which a shift is sought
DRIFT_ACCEPTED = 0.8  # the share of that distance below which a shift must bring it
DRIFT_BIN, FEWEST_VOTERS = 0.4, 12  # of the Hough transform over shifts; nuclei

# The distance between planes, in pixels, where it is not known.
ANISOTROPIES, LEAST_ANISOTROPY = [2 ** (step / 4) for step in range(19)], 2  # that are tried; that is applied
ANISOTROPY_FRAMES, ANISOTROPY_SAMPLE = 5, 200  # that judge them; nuclei of each

# The first estimate.
FLOW_FITS = 2  # each to the links that the one before gave
CLEAR = 0.3  # of a source's distance to its neighbour: if the flow leads so near, no other is sought

# Windows of time.
CORE_NUCLEI, CORE_FRAMES = 250_000, 10  # the fewest in a core, roughly
HALO = 2  # frames of context on either side, beyond the longest link
KEPT_NUCLEI, BUSY_NUCLEI = 2_000_000, 1_500_000  # whose neighbour lists are kept; that are worked on at once

# Candidates.
SURE, SURE_AT_FIRST = 0.9999, 0.95  # a move more probable than this is not doubted; in the first estimate
UNSETTLED_NEIGHBOURS, SETTLED_NEIGHBOURS = 7, 3  # of a predicted position, that a nucleus may be linked to
LEAST_LINK_ODDS, LEAST_DIVISION_ODDS = -9.0, -14.0  # log odds, of a link and of two together
MOST_DAUGHTERS = 5  # that are tried for one mother
RELATIVES, RELATIVE_ODDS = 2, -6.0  # the nearest of its own family that a nucleus always has as candidates

# Inference.
SWEEPS, DAMPING = 14, 0.25  # of belief propagation. Training runs through exactly these, which calibrates it.
CANCELLATION_GUARD = 1e-13  # relative; keeps a sum less one of its terms positive
LEAST_CLAIM = 1e-39  # odds; keeps those of an event without competitors finite
MOST_ROUNDS, CONVERGED = 14, 1e-3  # rounds stop when no larger share of links changes
SCORE_LIMIT = 40  # log odds
ORPHAN_PENALTY = 20.0  # log odds against the start of a track in a family that began earlier
TEMPERATURE = 1.3  # divides the final log odds; fitted on the movies of the calibration benchmark

# The integer program.
FIXED, EXCLUDED = 0.9, 1e-3  # events above or below these probabilities are no variables
DECIDED = 0.999  # the probability above which a window takes a move
IMPOSSIBLE = 1e-4  # and that below which it forgets an event
CYCLE_TOLERANCE = 1e-3
WINDOW, LOOKAHEAD = 3000, 1000  # variables that are decided at a time; later ones solved with them

# Proofreading. The sizes keep a local solution within a second.
LOCAL_NUCLEI, LOCAL_FRAMES = 2500, 5  # the budget of a local solution, and the fewest frames on either side
FREE_NEIGHBOURS, FREE_FRAMES = 10, 2  # of an edit, whose links are solved again
FREED = 0.5  # the probability with which their present links enter the first round
LEAST_ALTERNATIVE, MOST_ALTERNATIVES = 1e-3, 6  # the probability and number of those that are offered
LEAST_ERROR = 0.003  # the probability from which a link is listed
POOL_FACTOR = 10  # doubtful links that are considered for each row of the list
ALTERNATIVE_SHARE = 0.7  # of wrong links, about the share whose likeliest alternative is the right one
ODDS_LIMIT = 12  # log odds, as a feature

# Appearance.
RIDGE, FEWEST_EVENTS, MOST_EVENTS = 3.0, 5, 100_000  # of the logistic regression
CLOSE_COMPETITOR, COMPETITOR_POWER = 0.01, 0.25  # a less probable event counts less, by this power
HALF_TRUSTED = 4.0  # log odds between likely events and competitors at which evidence counts half
MEAN_SHARE = 0.1  # of a distance's mean, added to its median to scale it
EVIDENCE_LIMIT, FADING_PRIOR = 6, 10  # log odds, or usual distances; the weight in nuclei of no fading
DIRECTION_FLOOR = 1e-3  # radii

# Joint segmentation and tracking, set on simulated masks.
LARGEST_UNION, LARGE_FRAGMENT = 2.5, 0.98  # a union's volume, in this quantile of its frame's fragments
HYPOTHESIS_NEIGHBOURS, HYPOTHESIS_EVENTS = 14, 5  # that each may be linked to; moves, and divisions, kept
LEAST_HYPOTHESIS_ODDS, HYPOTHESIS_ODDS_LIMIT = -6.0, 8.0  # log odds
DETECTION_WEIGHT = 0.15  # radii of distance for a unit of negative log probability
DAUGHTER_SHARE, DAUGHTER_REACH = 0.2, 3  # the least of the mother's volume; the most of her radii
DEFAULT_CHANGE, CHANGE_FLOOR = 0.1, 0.02  # of a movie's usual change in log volume or shape
SHAPE_FLOOR, MAHALANOBIS_FLOOR = 0.03, 0.1
UNLIKELY_HYPOTHESIS, LIKELY_HYPOTHESIS = 0.02, 0.8  # a likely one among unlikely ones is no variable
LINK_WEIGHT, LINK_COST = 0.2, 0.1  # against one fragment in the right candidate; as a probability
MATCH_IOU = 0.5  # above which a candidate is a true mask
LONGEST_MERGE = 3
LEAST_PART, VOLUME_TOLERANCE = 0.08, 0.5  # the smaller part's share of a mask; the log ratio of both to it
CONTAINMENT = 1.2  # radii of a mask within which its parts' centres must arrive

# Training.
ROUNDS, TRAINING_GAP = 4, 2
LAYERS = {"links": (32, 16, 2), "moves": (64, 32, 1), "divisions": (96, 32, 1), "nuclei": (32, 16, 3)}
JOINT_LAYERS = (32, 16, 1)
LEARNING_RATES = {"links": 6e-4, "joint": 2e-3, "appearance": 3e-3}  # when adapting the built-in model
HALF_RATE_ERRORS = 200  # of the built-in model, at which it adapts at half that rate; a few would mislead it
FEWEST_LINKS, COMPLETE = 20, 0.9  # to train on; the share with a parent from which the rest truly have none
WEIGHT_DECAY, MAX_GRADIENT_NORM, FEWEST_STEPS = 0.05, 0.3, 60
CONSTANT_SD, SD_FLOOR = 1e-4, 0.2  # of a feature, for standardising it
BATCH_EVENTS, BATCH_ROWS = 3000, 1024
EASY_SHARE = 0.04  # that is trained on, of the examples that the last round got right with confidence

# The embedding of pixels.
POINTS, OCTAVES = 64, 4  # sampled from each mask; of the positional encoding
POINT_WIDTH, EMBEDDING_WIDTH = 32, 32
BATCH_TRACKS, VIEWS, VIEW_SPAN = 24, 3, 3  # tracks in a batch, nuclei of each, the most frames between those
TRIPLET_MARGIN, SQUARED_DISTANCE_FLOOR = 0.2, 1e-4  # between unit vectors
