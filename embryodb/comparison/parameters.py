"""The constants of a comparison.

Those marked "tuned" are cross-validated on planted changes by `recipes/comparison_parameters.py`. `TAIL_EMBRYOS`,
`FATE_DEGREES`, `FATE_KEPT` and `FATE_TOLERANCE` make no difference there, and were set on the lit-1 and pop-1
embryos. The others are conventions.
"""

CONFIDENCE = 0.95
SIGNIFICANT = 0.05  # the q below which reports and figures mark a difference

# The moderated test.
FEATURES_PER_BIN = 40  # the fewest whose mean gives one knot of the variance trend
MOST_BINS = 8
LEAST_VARIANCE = 0.05  # of the median over features: values that are counted in frames can agree exactly
PRIOR_DF = (1.0, 12.0)  # the range of the prior's degrees of freedom. Tuned
TAIL_DF = (1.5, 6.0)  # that of the errors' t distribution. Tuned: a few embryos cannot show a rare error
TAIL_EMBRYOS = 10  # the weight of the upper value, since heavy tails come from a few odd embryos
TAIL_QUANTILES = (0.9, 0.998)  # of the studentised residuals, which the t distribution is made to share
IRLS_STEPS = 6
SCREENING_SHARE = 0.5  # of the false discovery rate, spent on finding clades that differ as a whole. Tuned

# Measuring cells.
PHASES = 8  # the steps of a cell's life at which running means are kept
LEAST_COVERAGE = 0.8  # of the compared part of a cell's life, that an embryo must show
# Cycles. A birth counts as unseen if it is this long before the first nucleus, or this soon after the movie's
# start, where tracings have made-up divisions.
VAGUE = 0.25
TRACED_SHARE = 0.75  # an embryo counts as traced for as long as this share of its last cells are followed
OVERDUE = 1.4  # usual cycles: 8 standard deviations of a worm's, so that no late cell is called missing
CENSORED_RANGE = (-2.0, 3.0)  # SDs from the mean. A lower bound says nothing; a higher one is for `presence`
BIWEIGHT = 3.88  # SDs: Tukey's constant for 90% efficiency
STAGE_ERRORS = 3.0  # standard errors, within which a stage has the embryo's pace
FOUNDER_GENERATIONS = 4  # below a root, within which a clade is tested however few cells it has
FIRST_DIVISIONS = 8  # at which movies are lined up, to be drawn
FIRST_STAGE = 24  # cells in the first stage, for pace and alignment; each later one ends at twice as many
ALIGNMENT_ROUNDS = 2
ALIGNMENT_RIDGE = 0.02  # cells' worth of pull towards the whole embryo's map, which settles flat windows
BRIGHT = 0.99  # the quantile that is a gene's bright level
LEAST_COFACTOR = 0.02  # of that: below it, levels are compared by difference, not ratio
EXPRESSED = 3.0  # cofactors: the level in some embryo from which a test has its full weight
LEAST_INTEREST = 0.25  # the root of the weight that remains where a gene is off
LEAST_SIGNAL = 0.5  # of a clade's usual expression, that the cells which an embryo shows must hold
MOST_CELL_TYPES = 12  # in a text feature that is taken for cell types without being asked for
FEWEST_CONTROLS = 3  # for a test of how far embryos stray from the controls' mean

# Fate changes.
FATE_GENERATIONS = 4  # that are compared, from the daughters of a clone's first cell down
FEWEST_FATE_CELLS = 3  # measured, in each daughter's clone
FATE_PRIOR = 0.03  # that a given clone is transformed
FATE_KINSHIP = 0.35  # the prior of a candidate falls by this for each division that parts the two clones
FATE_HETEROCHRONY = 0.02  # and by this if they are of different generations
FATE_OTHER_CHANGE = 0.01  # the prior, for each measure, of a change that is no transformation
FATE_DEGREES = (0.8, 1.0)  # how far a transformation goes: a knock-down is seldom complete
FATE_KEPT = 0.1  # of the squared distance between two clones, that one may move and still have its fate
FATE_PARTIAL = 0.2  # and that a transformation leaves the measure as it was
FATE_TOLERANCE = 0.04  # of the variance between clones: how inexact a transformation may be. Tuned
FATE_EVIDENCE = {"timing": 1.25, "expression": 0.25, "movement": 0.25}  # observations a cell. Tuned
LEAST_FATE_PROBABILITY = 0.05  # that is stored
