"""The tuned constants of registration. Lengths are in nuclear spacings and times in cell cycles.

Unless a line says otherwise, a value was chosen by trial on the tuning data of docs/benchmarks/registration.md.
`recipes/registration_parameters.py` cross-validates the main ones.
"""

# The summary of a pool
SUMMARY_STEP = 0.1  # cycles between stages
STALE = 0.4  # cycles from a stage, beyond which a member's nearest nucleus says nothing about it
OUTLYING_MEMBER = 3.0  # a member with more than this many times the median squared misfit is weighed down
STRAIN_PRIOR = 0.1  # cells' worth of belief that an aligned member needs no affine map; a few cells fix none
MOST_COMPONENTS = 4
FEWEST_IN_COMPONENT = 2  # members
COMPONENT_COST = 0.3  # what a component must take off the sum of the members' log squared errors
# How many members of its own all the others are worth to a component, for its mean and for its covariance
MEAN_PRIOR, COVARIANCE_PRIOR = 2.0, 4.0
TIMING = 0.05  # cycles: the usual SD of a division's time between members
TIMING_PRIOR = 6  # members that this is worth, against a cell's own SD
TIMING_OUTLIER = 0.3  # cycles: a division that is further off counts as this far

# Templates
FEWEST_CELLS = 6  # in a frame that can be matched
FADED = 0.6  # a frame with less than this share of the cells before it has lost its tracks
RARE = 0.004  # a cell less likely than this to be alive is no candidate
RAREST = 0.02  # the least share of embryos that a canonical cell is taken to be in
TIMING_ALONE = 0.085  # cycles: the SD of a division's time between two embryos
TIMING_TAIL = 0.1, 2.2  # the share of divisions that are far off their time, and by what factor of the SD
STAGES_BLENDED = 3  # of the summary, whose covariances a template averages
# Where one embryo's cell is over a stretch of time says more about another's than where it is just now.
LAGS = tuple(step / 8 for step in range(-4, 5))  # cycles; all count alike
SMOOTHING = 0.75  # how far a single embryo's positions move towards that average
VELOCITY_LAG = 0.1  # cycles either way
LOCAL_SPACING_RANGE = 0.5, 3.0

# The covariance
HALF_RELIABLE = 6  # members at which the weights are midway between their two columns
KIN_GENERATIONS = 6
LENGTHS = {"touching": 0.85, "near": 1.3, "middle": 2.2, "far": 3.5}  # SDs of Gaussian kernels
CLONE_LENGTH = 2.6  # of the exponential kernel that limits a clone's common movement
LARGE_LENGTH, LARGE_RATIO = 5.2, 2.5  # the first of the large kernels, and each one's ratio to the last
LARGE_EXPONENT = 1.5  # with which their variance grows
LARGEST_BEND = 1.5  # radii of the embryo
ROUGHNESS_NEIGHBOURS, ROUGHNESS_LENGTH = 16, 0.8
LEAST_VARIANCE = 1e-4  # squared spacings
POSE_SD = 0.08  # how far a starting pose may be out, as a strain
# (structure, kernel): the weight with no members, and with very many. Fitted by recipes/registration_covariance.py,
# except for the large kernels, which reach beyond the patches that it fits.
COVARIANCE = {
    ("isotropic", "large"): (0.02, 0.005),
    ("isotropic", "self"): (0.015, 0),
    ("isotropic", "clone"): (0.028, 0),
    ("flow", "touching"): (0.013, 0),
    ("flow", "middle"): (0.022, 0.0068),
    ("members", "near"): (0, 0.16),
    ("members", "middle"): (0, 0.54),
    ("members", "kin"): (0, 0.59),
    ("roughness", "self"): (0, 0.35),
    ("roughness around", "self"): (0, 0.15),
    ("velocity", "all"): (0.037, 1.1),
    ("movement", "all"): (0.072, 0.33),
    ("movement", "clone"): (0.22, 0),
}

# Starting poses
ROTATIONS = 2500
DISTINCT_ANGLE = 25  # degrees between poses
REFINING_ANGLES = (7, 4)  # degrees, of the steps that improve one
POSE_EXCESS = 6  # rotations that take those steps and then ascend the density, for each pose wanted
ASCENT_STEPS, ASCENT_RATE = 12, 3.0  # a rate of 1 would be mean shift
POSE_SAMPLE = 600  # nuclei; more say no more about the shape
OUTLYING = 14  # the squared Mahalanobis distance from which a nucleus is left out of a cloud's moments
DENSITY_WIDTH = 1.0  # the kernel's SD in whitened units, times the cube root of the number of cells
LEAST_DENSITY_WIDTH = 0.13
DENSITY_FLOOR = 0.3  # of the density at a typical cell
JACOBIAN_SHARE = 0.7  # of a cut's change of volume that counts; the floor flattens the density likewise
STRAIN_WEIGHT, STRAIN_SCALE = 6, 0.15  # nats; and the anisotropy from which the prior flattens
HIDDEN_SHARES = (0.2, 0.4), (0.3, 0.55)  # of the embryo, in the first and second search for a partial stack
CUT_DIRECTIONS = 64
CUT_SLOPE = 4.0  # log odds of being visible for each spacing of depth, at a start

# Expectation propagation
CANDIDATES = 12  # cells for each nucleus
STUDENT_FREEDOM, STUDENT_SCALE = 7, 5.5  # of a nucleus's error; the scale is squared
BELIEF_ROUNDS = 12
LANDMARK_ODDS = 1e6
DAMPING = 0.3  # the share of a site that an update keeps
SETTLING_STEP = 0.8  # the share of the way that a cheap update goes
LEAST_FIRMNESS = 0.4  # of its matches' weight, with which a cell that is torn between nuclei holds its place
RESTART_VARIANCE = 0.023  # squared spacings, added to each match that is carried to another template
MISSING, SPURIOUS = 0.05, 0.03  # the shares of cells and of nuclei with no partner, at a start
PRIOR_UNMATCHED = 0.01  # and in the prior
PRIOR_NUCLEI, PRIOR_MODES = 30, 10  # what the priors on those shares and on the two scales are worth
OWN_SCALE_RANGE, JOINT_SCALE_RANGE, MISSING_RANGE = (0.1, 6.0), (0.2, 30.0), (0.002, 0.6)
DISPLACED = 0.8  # without members, the share of left-over cells and nuclei that belong together after all
CUT_PRECISION = 0.1  # of the Gaussian prior on a cut's slope, in log odds for each spacing
CUT_OFFSET_PRECISION = 0.1  # of that on its offset, as a share of the same
CUT_COST = 1.0  # nats for each root of the number of nuclei: what a cut must gain, beyond the noise

# The search over poses, stages and components
ROUGH_ANCHORS, ROUGH_RANK = 64, 80  # of the models that the search uses
ANCHORS_PER_MEMBER, ANCHOR_RANGE = 6, (260, 600)  # of a full model; a small embryo's has one for each cell
MOST_ANCHOR_PAIRS, FEWEST_ANCHORS = 3e6, 50  # anchors times cells, which bounds its memory
STARTS = 6  # poses of each chirality
SETTLED_CONTRAST, SETTLED_LEAD = 1.0, 4.0  # as CONTRAST and LEAD: with either, the search for a pose ends
CUT_LEAD = 1.5  # added to LEAD for a partial stack, which has many more ways to fit by chance
KEPT = 8  # the most rough fits that are carried on: four turns of a spiralian, and their mirror images
EARLY_MARGIN = 4, 0.4  # a start that is so many nats behind, for each root and each nucleus, stops at once
KEPT_MARGIN = 6  # nats behind the best, for each root of the number of nuclei
RIVALS = 4  # the most that get a full fit
LEAST_ROUGH, LEAST_REFINED = 0.003, 0.01  # probabilities of poses that are carried on
COUNT_RANGE = -0.08, 0.25  # the log ratio of a starting frame's cells to the nuclei
STAGE_STEP = 0.14  # cycles between the frames that are tried first
MOST_STAGES = 8
STAGE_SD = 0.22  # cycles: the scale of the prior about a declared stage
LANDMARK_REACH, LANDMARK_WORTH = 1.75, 2  # local spacings; nats for each root of the number of nuclei
FIRST_BLUR = 0.45  # spacings; annealed to 0 in a step for each `NUCLEI_PER_STEP` of the root of the count
NUCLEI_PER_STEP, STEP_RANGE = 6, (4, 10)
NEIGHBOUR_BLURS = (0.18, 0)  # after a move to another frame or component
PERTURBED_BLURS = (0.26, 0.18, 0, 0)
PERTURBATION = 2.5  # prior SDs of each mode
PATIENCE = 0, 4, 8  # perturbations in a row that gain nothing: for a clear, an unclear and a rivalled fit
LEAST_GAIN = 2  # nats
FULL_SETTLING = 3  # cheap updates after each step of a full fit
FULL_BLURS = (0.18, 0), (0.3, 0.13, 0)  # of a clear fit, and of an unclear one
CLEAR = 0.8  # nats a nucleus: a fit with this log likelihood ratio needs little more care
EVIDENCE_NOISE = 0.06  # the share of the log evidence that is taken to be noise
MIRROR_ODDS = 1 / 6  # before looking
# A bilateral embryo fits well both ways, and its mirror image often somewhat better by chance.
GOOD_UNMIRRORED, MIRROR_HANDICAP = 0.6, 3.5  # nats a nucleus; the most tempered nats that are then discounted
SAME_POSE, SAME_POSE_RANGE = 0.175, (0.52, 1.05)  # spacings for each cube root of the count, and its limits

# MCMC
TEMPERATURE = 1.35  # at which matchings are counted; above 1, as no model knows all variation
HOTTEST, ROUNDS = 2.0, 20  # a cycle anneals from this temperature for so many rounds, then counts as many
BURN_IN_CYCLES, CYCLES = 4, 8  # the most before and after the refit
SAMPLING_ERROR = 0.05  # the RMS standard error of a nucleus's probabilities at which a chain stops
HEAVY_TAIL = 20  # the squared Mahalanobis distance from which errors are far commoner than a Gaussian's
NARROWING = 0.9  # of the Gaussian's variance; the heavy tails make up the rest
LEAST_MISSING = 0.006
UNTILED, TILE = 700, 200  # the most nuclei that are sampled as a whole, and otherwise in one tile
REMOTE = 0.015  # a tile leaves out the cells that are proposed less often, and no kept match is so rare
PROPOSE_NONE, PROPOSE_HELD = 0.01, 0.4  # the proposal's weights for no cell, and for the matches so far
PROPOSAL_EXPONENT = 0.7  # of a cell's probability of being there, which limits how often it is proposed
CONTACT_NEIGHBOURS = 20  # of each nucleus, that it is expected to touch or not
CONTACT_RANK_OFFSET = 3  # added to the rank of a neighbour before its log is taken
CONTACT_PRECISIONS = (0.01, 0.01, 0.01, 0.01, 1)  # of the priors on the contact regression's coefficients

# Diagnostics
LEAST_PROBABILITY = 0.02  # of a match that is kept
UNEQUAL = 3  # clouds whose sizes differ by more than this factor are not compared
MODEL_ERROR, MOST_MODEL_ERROR = 0.003, 0.35  # the probability that the model is wrong about a nucleus
ERROR_NEIGHBOURS, ERROR_PER_AMBIGUITY = 12, 0.15  # it grows with the ambiguity of so many nuclei around
REGULARITY = 7.2, 12.0, 6.0  # and with that of all, times clip(a / own scale - b, 0, c)
ABNORMAL = 0.2  # and by half of what the log likelihood ratio lacks of these nats a nucleus
LEAD = 2.0  # nats for each root of the count, by which a real pose leads the third best
LEAD_CREDIT, LEAD_CREDIT_LIMIT = 1.3, 0.3  # less this times its ratio, up to so many nats a nucleus
CONTRAST = 0.8  # or else, nats a nucleus by which it leads a typical wrong pose
LUCK, LUCK_NUCLEI = 19, 5.5  # nats that some affine map gains on any few points, less one for so many more
LEEWAY = (30, 100), (0.22, 0.4)  # by count, the nats a nucleus that an abnormal embryo may fall below chance
DECISIVENESS = 3  # log odds for each unit of those margins
OLDER, YOUNGER = 1.1, 0.72  # times the target's most and first cells: the specimen is outside the movie
AT_THE_END = 0.1  # a frame is at an end of the movie if its count is within this share of the end's
STAGE_CONFLICT, LAST_STAGE = 0.45, 0.18  # cycles from the declared stage, and from the movie's end
LEAST_AGREEMENT = 0.25  # a published method that finds less of the default's matches is remarked on
NOTABLE_RIVAL = 0.05  # the probability of a pose that the report mentions

# Common labels for unnamed clouds
PASSES, TURNS = 3, 36  # the labels are improved by so many passes over the clouds, or so many registrations
FOLDS, LARGEST_BATCH = 5, 8  # of the last pass, and clouds in a batch of the others
TYPICAL_SIZE = 0.6  # the quantile of the clouds' sizes at which the first labels are sought
SHAPING = 0.3  # the least probability of a match that shapes the average
COMMON = 0.4  # the share of clouds that a label needs
