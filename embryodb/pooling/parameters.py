"""The constants of pooling.

Lengths are in neighbour spacings (`core.neighbours.spacing`), times in cell cycles (`core.lineage.cycle_length`) and
scores in nats, unless a line says otherwise. Those marked (t) were chosen on the tuning embryos, EPIC's
odd-numbered files, whole, corrupted and with planted phenotypes, and `recipes/pooling_parameters.py` cross-validates
the main ones. The rest are round figures that state what the model means.
"""

TINY = 1e-9  # keeps a quotient finite
NUCLEI_PER_PROCESS = 250_000  # that repay starting one

# The tree of an embryo
PATH_SAMPLES = 6  # positions kept of each cell's life
SPACING_TIMES = 10  # at which the spacing is measured
FOUNDER_START = 0.25  # a root that starts later than this is an orphan
WHOLE_SHARE = 0.95  # of its greatest cell count, below which a movie no longer shows the whole embryo

# Track repair. A "step" is the mean distance that a nucleus moves in a frame.
LONGEST_GAP = 4  # frames; across a longer one, the other embryos place a track
LINK_CANDIDATES, MOTHER_CANDIDATES = 4, 10  # nuclei of each earlier frame that are tried
LEAST_STEP = 0.023  # spacings
STEP_WINDOW = 5  # frames over which the step is averaged
LEAP_SPACINGS, LEAP_STEPS = 2.3, 6.0  # a link longer than both is suspect (t)
JUMP_STEPS = 2.0  # a link longer than this may be swapped (t)
SWAP_GAIN = 0.4  # a swap is undone if that leaves this share of the squared jumps (t)
CLEAR_SWAP_GAIN = 0.15  # the same, in an embryo with few suspects (t)
RELINK_COST = 3.0  # times the squared length, for moving a link to a track's end (t)
GAP_STEPS = 2.0  # how far a nucleus goes in a gap of one frame (t)
SURE_GAP, LIKELY_GAP, WIDEST_GAP = 0.46, 0.58, 1.15  # spacings, for the two passes of gap closing (t)
MIDPOINT_SHARE = 0.25  # of the sisters' distance: how far their midpoint may be from the mother (t)
FARTHEST_MIDPOINT = 0.8  # spacings (t)
LEAP_CREDIT = 0.8  # the share of a leap in the sister's track that counts for a division (t)
DIVISION_GAP_STEPS = 0.6  # the cost of each frame of a gap at a division (t)
MOTHER_LEAD = 0.17  # spacings by which a mother must beat the next best (t)
FALSE_ALARMS = 0.01  # swaps for each cell that unusual motion suggests in faultless tracks (t)
BRIEF_TRACK = 0.1  # cycles; a shorter track that leads nowhere is a false detection

# Tree matching
MATCH_GAIN = 3.0  # of two cells on the same path (t)
USUAL_DISTANCE = 0.63  # between corresponding cells (t)
DISTANCE_TAIL = 2.0  # the exponent of the Student t density of that distance (t)
LEAST_OVERLAP_WEIGHT = 0.3  # of two cells that are barely seen together (t)
INHERITED_OFFSET = 0.7  # the share of a mother's usual displacement that her daughters keep (t)
DISPLACED = 1.5  # a displacement beyond this is a phenotype, and is inherited whole (t)
USUAL_CYCLE_RATIO = 0.12  # the log ratio of corresponding cycles (t)
RETIMED = 0.3  # a log ratio beyond this is a phenotype, and is inherited whole (t)
GREATEST_PACE = 3.0  # the factor by which a clone may be fast or slow
AXIS_CONCENTRATION = 3.5  # von Mises-Fisher, of corresponding division axes (t)
OUTLASTS = 0.2  # a cell that goes on this long after the other divides may hide a division (t)
LEAST_ERROR_COST = 3.0  # of supposing a tracking error, in an embryo that is full of them (t)
MANY_ERRORS = 0.3  # repaired links for each cell, in such an embryo (t)
NAME_HINT = 2.0  # paid where a member's given names first disagree (t)
NAME_WEIGHT = 20.0  # for each cell whose name is followed: more than its path can say
HEIR_BONUS = 5.0  # for the cell that descent or a name points to (t)
BEAM_WIDTH, LEAST_BEAM_WIDTH = 5, 2  # pairs followed for each cell: near ones, and at any distance (t)
BEAM_REACH = 2.3  # what counts as near (t)
BEAM_MEMORY = 0.8  # the weight of the mothers' rank in their daughters' (t)
ROOT_CANDIDATES = 8  # template cells that are tried for each root
ROOT_KIN = 3  # of those, the nearest whose mothers and daughters a founder tries too (t)
STAGE_ERROR = 0.5  # by which the warp may misplace the start of a movie (t)
FOUNDER_DELAY = 1.5  # how early or late a founder may be, once the others are placed
NORMAL_FIT = 0.6  # of the median founder's score for each cell: one with less is placed after the others (t)
LARGE_CLONE = 6  # cells, from which an option is also judged by those that it leaves unmatched (t)
COVER_WEIGHT = 2.0  # error costs, for each cell that no founder covers (t)

# Alignment
POSE_TIMES = 32  # at which the pose is fitted
DEFORMATION_TIMES = 6  # at which the smooth deformation is
DEFORMATION_RIDGE = 0.5  # landmarks' worth of pull towards no deformation (t)
DEFORMATION_SMOOTHNESS = 2.0  # and towards that of the times before and after (t)
DEGREE_STIFFNESS = (0.1, 1.0, 3.0)  # factors of both, for constant, linear and quadratic terms (t)
LEAST_VOLUME = 0.2  # the share of the embryo's volume that a deformation must leave
ROTATION_SHARING = 0.01  # the weight of other times in a rotation that few cells fix
ROTATION_REACH = 1 / 8  # of the movie, over which those times count
CAUCHY_SCALE, LANDMARK_CAUCHY_SCALE = 3.0, 2.0  # median residuals at which a weight is a half
LEAST_LANDMARK_WEIGHT = 0.05  # of a pair that is barely seen; a whole cycle has 1
NAME_ROUNDS, SHAPE_ROUNDS = 4, 6  # the most of matching and refitting, from either kind of start
LEAST_IMPROVEMENT = 1.02  # the factor by which a round must raise the score for another to follow
SAME_PAIRS = 0.98  # nor does one follow if this share of the pairs has stayed
MAIN_AXIS_WEIGHT = 10  # of anterior and posterior markers; left and right sisters are often askew

# Pose search
POSE_FOUNDERS = 24  # fewer clones than this say little about the pose (t)
MOST_CLONES = 64, 256  # of the embryo and of the template that are compared
POSE_STAGES, POSE_GROWTH = 4, 8  # times at which clones are compared, while the cell count grows so many fold
POSE_ENDED = 0.25  # the share of the last cells that may have ended by then
CLONE_SIZE_WEIGHT = 0.3  # squared radii for a squared log ratio of sizes (t)
ROTATIONS = 600  # on the grid
POSE_STARTS, POSE_RESULTS = (12, 35.0), (12, 20.0)  # how many of each chirality, and how many degrees apart
POSE_ANNEALING = (0.2, 0.1, 0.1, 0.05, 0.05, 0.03)  # temperatures of soft assignment, in squared radii (t)
POSES_MATCHED, POSE_MARGIN = 6, 1.2  # at most so many are matched, within this factor of the least misfit (t)
MIRROR_LEAD = 1.15  # the factor by which a mirror image must score more (t)
MIRROR_RESIDUAL = 0.5  # or, from names, the share of the squared residual that it must leave
AGREES, DISAGREES = 0.7, 1.6  # distances at which a cell agrees fully, and not at all (t)
SAME_AXIS = 0.7  # the cosine between division axes that agree
FOUNDER_WEIGHT, ALL_FOUNDERS_WEIGHT = 0.1, 4.0  # in newborn cells: founders show only their places
UNSEEN_WEIGHT, ALL_UNSEEN_WEIGHT = 0.05, 5.0  # cells of other stages, which are taken to disagree
ANCHOR_PRIOR = 10.0  # cells that are taken to disagree, so that a few early ones anchor nothing (t)
LEAST_AGREEMENT = 0.6  # of a member. Embryos of one species reach about 0.9, and others about 0.25 (t)
LEAST_COMPARED_AGREEMENT = 0.4  # of a compared embryo that has no anchor (t)
AGREEMENT_WIDTH = 0.04  # a rise in agreement that multiplies the odds of a pose by e (t)
GOOD_AGREEMENT = 0.85  # no other pose is then sought (t)

# Consensus
OVERDUE = 0.25  # a cell that has not appeared this long after it was due is absent
LEAST_PRESENCE = 0.1  # of a canonical cell that most embryos lack
GLIMPSE = 0.05  # a cell that one embryo shows for less than this is no cell
SIMULTANEOUS = 1e-3  # times this close are the same
LOST_SHARE = 0.75  # of the embryos with a cell that must lose it for the canonical cell to end
BREAK_DIVISIONS = 3  # divisions that a broken track outweighs, in the choice of the first template
MOST_ROUNDS = 5
MATURE = 16  # members, whose mean is as good a template as that of more (t)
LEAST_GROWTH = 1.002  # the factor by which the template must grow for another round

# Time and units
WARP_KNOTS = 12
WARP_STIFFNESS = 2.0  # divisions' worth of pull against a bend (t)
LEAST_WARP_RATE = 0.1  # of the mean rate
CLOCK_KNOTS = 41
USUAL_Q10 = 2.5  # the middle of the range 2 to 3 that is usual for ectotherms
Q10_SPAN = 2.0  # °C that embryos must span for Q10 to be fitted
OUTLIER_DEVIATIONS = 6.0  # median absolute deviations, or four SD, of log size or log duration
OUTLIER_FACTORS = 1.5, 3.0  # within the first an embryo is never an outlier, and beyond the second always
TYPICAL_RADIUS, TYPICAL_CYCLE = 50.0, 60.0  # µm and minutes; they only settle a tie between units
OUTLYING_TIME = 2 / 3  # of a cell's cycle: a time this far from the embryos' median is not averaged

# Fixed specimens
FEWEST_SHARED = 4  # nuclei in common that fix a pose
NAMED_SHARE, COMPLETE_SHARE = 0.5, 0.95  # of nuclei with names: to be posed by them, and to lack the rest
WORST_FIT = 0.4  # the share of a specimen's variance that its pose may leave unexplained
MIRROR_VOLUME = 0.4  # the share of the residuals' generalised variance that a mirror image must leave (t)
LEAST_VARIANCE = 1e-5  # of a residual, as a share of the specimen's
FIXED_NAME_WEIGHT = 6.0  # how much better another cell must fit for a name to be changed (t)
FIXED_CANDIDATES = 8  # cells that are tried for each nucleus
RESIDUAL_FREEDOM = 9.0  # degrees of freedom of the Student t density of a residual
COVARIANCE_PRIOR = 8.0  # specimens' worth of pull towards the mean covariance
RESIDUAL_CAP = 3.0  # median residuals, beyond which one counts no more for the covariance
COVARIANCE_FLOOR = 0.1  # of the median squared residual

LEAST_LISTED = 0.01  # the probability of a candidate other than the best that is stored
