"""The constants of expression.

A cost is minus a log probability, in nats. Those marked "tuned" were chosen on half of the EPIC movies and on
simulated stains; `recipes/expression_parameters.py` cross-validates them. The others are stated priors,
or numerical settings.
"""

import numpy as np

# The background.
POWERS = (0.03, 0.4, 1.0)  # of the Box-Cox scale: lognormal, gamma-like and normal noise
COUNT_VARIATIONS = (0.1, 0.4)  # coefficients of variation of a count's mean between nuclei
MOST_COUNTS = 10  # whole numbers may be counts if their darkest are no higher
LEAST_COUNT = 0.02  # the mean count of a background that shows none
LEAST_NOISE = 1e-12  # only to avoid a division by zero
FADE_BENDS = np.array([-2, -1, -0.5, -0.1, 0.5, 1, 2])  # rates of the exponential fades, per SD of depth
FADE_SHRINKAGE = 4.0  # a slope shrinks as if this many cells had none
FITTED_FREEDOM = 6.0  # twice the parameters of a background's mean, as in Akaike's final prediction error
FADE_REACH = 2.5  # SDs of its nuclei's depth, beyond which a fade is not extrapolated
FADE_ERROR = 0.12  # how far a background strays from its fitted fade, as a share of it; tuned
DEPTH_RANGE = 3.0  # SDs
OUTLIER_SHARE, OUTLIER_WIDTH = 0.003, 3.0  # of a Cauchy tail for debris and poor masks; its width in SDs
MASKED_SHARE = 0.05  # the usual share of zeros where they stand for nuclei outside a mask
PATCH_RANGE, PATCH_SPREAD = 1.4, 0.15  # the most log contrast of autofluorescent patches, give or take; tuned
OFFSET_COST = 0.3  # per squared SD that a subtracted background lies above 0; tuned
PATTERNED_OFFSET_COST = 20.0  # more, times the coherence of neighbours; tuned
FEW_NEGATIVE = 0.02  # the share of negative values from which those count in full; below it, by the square
MOST_LIFT = 2.0  # SDs by which a background below zero is raised towards it, for scoring

# The signal: heights over the background, in its SDs.
LEAST_HEIGHT, HEIGHT_STEP, HEIGHT_COUNT = 4.3, 0.12, 64  # a geometric grid; tuned
DIM_HEIGHTS = (2.0, 3.0)  # signal that cannot be told from noise in a single nucleus
DIM_AS_OFF = 0.3  # the weight with which those count against a nucleus's being on; tuned
DARK_HEIGHTS, DARK_STEP = (-50, -25, -12, -6, -3.5), 0.3  # where a bright neighbour's light was subtracted
DARK_DISCOUNT = 0.75  # on the likelihood of those; tuned
MOST_DIMMING = 0.35  # of the signal's log, per SD of depth; tuned
DEPTH_LAYERS, LAYER_WEIGHT = 4, 10.0  # layers that have their own share of signal, and its prior's cells
HEIGHT_WEIGHT = 2.0  # cells, of the even prior over heights
MIXTURE_COST = 3.0  # of having signal at all; tuned
HEIGHT_COST = 0.3  # per height, times the log of its nuclei; tuned
OVERLAP_COST = 20.0  # times the overlap of background and signal, as a share of the smaller; tuned
SHARE_COST = 2.0  # times the log of one over the background's share of the nuclei; tuned
FEW_COST = 8.0  # over the background's cells, since a few always fit themselves; tuned
# SDs of the log height between which that cost sets in: an even signal stands apart.
EVEN_SIGNAL = 0.25, 0.5

# That the lowest population is signal too.
UBIQUITOUS = 0.35  # the probability if it is the only one, or runs on into the signal without an edge
TWO_LEVELS = 0.01  # and if a distinct signal lies above it
NO_EDGE = 0.1  # the overlap from which there is no edge
ZERO_COST = 300.0  # times its share of values that are not positive...
NEAR_ZERO = 0.1  # ...or, beside masked zeros, below this share of its level
ZERO_COUNT_COST = 20.0  # for counts: times the share of zeros that its mean implies
# Noise ends at these multiples of the negative values' median or number; tuned.
NOISE_REACH, NOISE_COUNT = 3.7, 7
SETTLED = 0.1  # a probability this near to 0 or 1 leaves no question
# The log odds that a nucleus's mean over its surroundings' adds. A blank's cytoplasm may outshine its nuclei too.
SURROUNDINGS = {0.4: 2.5, 0.6: 1.0, 0.75: 0.0, 0.85: 0.0, 0.93: -1.5, 1.08: -1.5, 1.25: 0.0, 1.6: 5.0}
REPLICATE_ODDS = 50.0  # that a replicate adds if it agrees with one reading only
LEAST_UBIQUITY = 1e-4  # without a control, as no model is exact
SUBTRACTED_ODDS = 2e5  # that other stains add if their backgrounds were subtracted
# Negative values from which a background is subtracted, and at 0.
SUBTRACTED_SHARE, CENTRED_SHARE = 0.15, 0.35
# SDs of the log, by which a gene's stains' backgrounds may differ.
BACKGROUND_SPREADS = np.array([0.15, 0.5, 1.5])
CONTRASTS = np.log([2, 3, 5, 8, 12, 20, 40])  # of signal over background
# The top of a scale of scores; each step more costs so much.
USUAL_SCORE, HIGHEST_SCORE, SCORE_STEP_COST = 3, 5, 2.0
SCORE_EVENNESS = 2.0  # the Dirichlet prior of the scores above 0
ZERO_SCORE_WEIGHT = 2.0  # the Beta prior of the share of 0, against 1: most genes are off in most cells
EVEN_ODDS = 0.5  # that small whole numbers are equally common, be they scores or a blank's counts
SCORE_PATTERN_ODDS = 20.0  # log odds of scores against blank counts, times the coherence of neighbours

# Controls and earlier frames.
NOISE_GROWTH = 0.1  # the SD of the log by which noise grows from one window to the next; tuned
LEAST_GROWTH, MOST_GROWTH = 0.25, 0.5  # the shares of its level by which a background may rise...
GROWTH_SDS, DRIFT_SDS = 8.0, 0.5  # ...the SDs that it rises between those bounds, and those that any may
MOST_BLEACHING = 3.0  # the factor by which it may fall from one window to the next
CONTROL_TOP, CONTROL_MARGIN = 0.99, 0.25  # a control's range ends at this quantile, and this share beyond
WINDOW_NUCLEI, WINDOW_GROWTH = 300, 0.3  # a window's least nuclei, and its least share of all before it

# Light from neighbouring nuclei.
SPILL_NEIGHBOURS = 8
SPILL_LIGHT = 10.0  # SDs: neighbours that are this bright show whether their light spills
ALONE = 0.1  # the share of nuclei, those with the dimmest neighbours, that are taken to have no spill
# Spill reaches this multiple of its median, up to this share of the brightest.
SPILL_REACH, MOST_SPILL = 10.0, 0.3
FAR_SPILL = 0.2  # all nuclei have neighbours of at least this share of the bright level
STEEPNESS = 8.0  # log odds per unit of the ratio to the most spill or autofluorescence

# Fitting.
SAMPLE = 600  # nuclei of a window that a fit looks at
FEWEST_INDEPENDENT, MOST_INDEPENDENT = 12, 200  # cells that they count for, as no model is exact; tuned
START_SHARES, REFERENCE_SHARES = (0.02, 0.12, 0.4, 0.8, 1), (0.8, 1)  # of background; 1 is a blank
GRADED_SHARES = (0.4, 0.8)  # the same, under a signal that grades out of it
FEWEST_MEMBERS, START_NOISE = 4, 0.3  # fewer nuclei do not show their noise, which starts at this share
EM_STEPS = 12
NEGLIGIBLE = 0.05  # a candidate's probability beside the best one's

# Evidence on a target.
SEEN = 0.3  # the match probability from which a nucleus counts as observed
LEAST_SHARE = 0.02  # of a stain's nuclei that are on, and off, as wrong matches draw them
LOOKS = 8  # independent looks that a live reporter gives at a cell in one cycle, at any frame rate
REPORTER_TRUST, OWN_TRUST = 0.95, 0.999
USUAL_TRUST, LEAST_TRUST = 0.95, 0.75  # with no floor, EM can explain a whole stain away as wrong matches

# Replicates. Times are in cell cycles.
MARGIN = 0.4  # how far from its own time a stain is still evidence for a stage
SAME_STAGE = 0.25  # stains this close are replicates, unless their stages were declared
AGREE = 0.4  # the least agreement of two replicates
TOLERATED = 0.04  # share of cells that may differ even where chance predicts that none do
FEWEST_SHARED = 5  # cells, for a comparison

# The hidden Markov model. Times are in cell cycles.
USUAL_RATES = np.array([0.06, 0.03])  # on and off, where the data say nothing
USUAL_START = 0.2  # the share of cells that are on at the start
FIRST_RATE = 0.25  # where EM starts: from the usual rates, it never finds a gene that comes and goes
RATE_WEIGHT, TRUST_WEIGHT = 0.25, 20.0  # of the usual values, in switches and in matches
RATE_STEPS, RATE_TOLERANCE = 60, 0.01
BEFORE, AFTER = 0.8, 2.0  # over which confidence fades outside the evidence: cousins often switch on together
PRIOR = (0.05, 0.25)  # what it fades to: the share of cells seen on, within these bounds
FAINT = 0.1  # evidence with less influence on a nucleus leaves it to the prior
FIXED_TRANSITIONS = ((0.8, 0.2), (0.2, 0.8))  # per frame, from Lalit's dissertation

# Levels. They diffuse on the scale asinh(level / knee).
KNEE = 0.1  # as a share of the bright level
BRIGHT = 0.99  # the quantile that is the bright level
ON_DIFFUSION, OFF_DIFFUSION = 0.2, 0.005  # variances per cell cycle
GAIN_SPREAD = 0.5  # the SD of the log by which backgrounds differ at equal brightness
GAIN_STEPS = 5
USUAL_SPREAD, SPREAD_WEIGHT = 0.35, 4.0  # between embryos, as a share of the level; its prior's embryos
COVERAGE = 0.9  # the quantile of the residuals that the spread is fitted to

# Which time to stain.
CANDIDATE_TIMES = 25
MATCHED = 0.9  # the match probability that a new stain is expected to have
DRAWS, NODES = 12, 400_000  # histories to draw, and the most nodes in all of them: large trees need fewer
