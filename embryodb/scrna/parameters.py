"""The mapping's constants.

"Tuned" means chosen on the tuning cases of `recipes/scrna_parameters.py`, which also cross-validates them. Weights
are in nats. Sizes bound time and memory, and are not tuned.
"""

# Sizes
MOST_PROFILES = 2000  # further sequenced cells are grouped by k-means
MOST_SITES = 4000  # further imaged cells take after the nearest of these
SAMPLE = 10_000  # sequenced cells from which genes and components are chosen
VARIABLE_GENES = 2000  # Seurat's and scanpy's custom
ABUNDANCE_BINS = 20  # within which genes' variances are compared; the same custom
PROBE_GENES = 200  # on which reliability is measured
PROBE_CELLS = 200  # that tell whether values were counts
COARSE_SIZE = 200  # regions, and groups of profiles, of the coarse problem
MOST_NEIGHBOURS = 90  # of a site
MOST_FOLDS = 8  # of markers, in cross-validation
COUPLING_ENTRIES = 250_000  # that are stored of the coupling or the posterior, ...
FEWEST_PARTNERS = 96  # ... unless that leaves a row fewer than these
LEAST_WEIGHT = 0.005  # of a stored entry, as a share of its row's largest
LENDERS = 3  # sites that a cell beyond MOST_SITES takes after

# Sequenced cells. Tuned, but for the first four.
ROUNDING = 0.05  # the mean distance from whole numbers, below which values were counts
MOST_LOG = 20  # values beyond this are no logarithms of counts
FEWEST_GENES = 30  # whose total tells the depth of sequencing
SCALE_FLOOR = 0.001  # of a gene's SD, as a share of the mean SD
POWER = 0.5  # to which counts are raised
GENE_SCALING = 0.75  # genes are divided by this power of their SD
COMPONENTS = 50
WHITENING = 0.15  # components are divided by this power of their variance
DIFFUSION_COMPONENTS = 12
DIFFUSION_DAMPING = 0.001  # keeps the slowest mode's weight finite
NEIGHBOURS = 12  # of a profile
RIDGE = 3.0  # of a marker's regression on the other genes, in mean variances of a gene
REGRESSION_SHARE = 0.6  # of what a marker borrows; the rest is from neighbours
MARKER_POWER = 1.3  # of denoised markers, times the squared reliability
MARKER_FLOOR = 0.01  # added to them first, as a share of a typical value where they are detected
LEAST_RELIABILITY = 0.2  # that of the noisiest tuning data
MOST_RELIABILITY = 0.95  # keeps the transport from freezing

# Batches, after Harmony (Korsunsky et al. 2019). Not tuned.
BATCH_CLUSTERS = 20
BATCH_ROUNDS = 3
BATCH_SHRINKAGE = 5.0  # cells without an offset, added to each batch in each cluster

# Sites. Tuned, but for the last four.
LINEAGE_WEIGHTS = (0.0, 0.25, 0.5, 0.75)  # that cross-validation chooses from
ANNOTATION_WEIGHTS = (0.0, 0.3, 0.6, 0.9)  # likewise
CLOSE = 6  # neighbours that touch a cell
REACH = 10  # neighbours, the distance to the last of which is the unit of space and of lineage
KINSHIP_DECAY = 3.0  # divisions over which a relative's weight falls by e
INHERITANCE = 0.85  # the share of markers' smoothness among relatives that transcripts do not have
BLUR = 4.7  # steps of smoothing of the result, at a smoothness of 1, times ...
BLUR_POWER = 0.7  # ... this power of the share of noise
BLUR_STEP = 0.7  # the most that one step takes from neighbours
EDGE = 1.4  # nats that a neighbour's weight loses there for a unit of squared distance in markers
REPORTER_WINDOW = 1.0  # cell cycles before and after a site, between which a live reporter's rise is taken
PERDURANCE = 0.9  # the most of a live reporter that outlasts this window
BRIGHT_QUANTILE = 0.98  # of a gene's levels, from which it is fully on
LEVEL_POWER = 0.5  # of a level's share of that
LEAST_CONTRAST = 0.3  # between a usable marker's extremes, from 0 to 1
SPAN = 0.5  # cell cycles on either side of the stage
AGE_ERROR = 0.5  # cell cycles: the SD of a stated age
LEAST_SITE_MASS = 0.05  # as a share of the mean

# Transport. Tuned.
MARKER_WEIGHT = 2.5  # of the cosine between markers, times ...
MARKER_COUNT_POWER = 0.25  # ... this power of their number; `transport` has the objective
FIELD_WEIGHT = 6.5  # of the cosine between a profile and the field
MASS_WEIGHT = 2.6  # of the Kullback-Leibler divergence from the profiles' masses
DEPTH_POWER = 2.5  # of a profile's depth, by which it is preferred as far as the masses are loose
SEARCH_MARKER_WEIGHT = 12.0  # in the coarse problem
SEARCH_FIELD_WEIGHT = 22.0  # likewise, at a smoothness of 1
SWEEPS = 4  # of Sinkhorn's scaling, for each field
REGION_SHARES = (0.35, 0.012)  # of the embryo, over which the coarse field is averaged at first and at last
COARSE_STEPS = 10
SITE_COUNTS = (30, 20, 15)  # of neighbours, over which the full field is
STARTS = 16  # at most, from random gradients; and then as many from parts of the best attempts
CONFIRMATIONS = 4  # the search ends once so many starts, and most of them, have found the best arrangement
PARENTS = 3  # the best attempts, of which parts are kept
START_COMPONENTS = 8  # diffusion coordinates that a start has a gradient of
ALIKE = 0.75  # the least cosine between two fields of one arrangement
RIVALRY = 0.018  # of the best score, times the root of the noise: a start so far behind counts 1/e as much
RIVALRY_POWER = 0.4  # of the arrangements' odds, when their agreement is judged
LEAST_ODDS = 0.03  # of an arrangement that is solved in full
MOST_ARRANGEMENTS = 5

# Selection. Tuned on the fly with and without its head.
MARKER_SLOPE = 2.2  # a marker's log odds for an SD of its level, times the root of the signal-to-noise ratio
SHEDDING_COST = 0.45  # for each nat of mass lost, over the signal-to-noise ratio
FORCED_SHEDDING_COST = 0.1  # its most, once some cells are taken to be unmatched
SELECTION_RIDGE = 0.1  # the precision of the prior on each slope
SELECTION_EVIDENCE = 1.25  # that shedding must gain over all cells, for each marker
SELECTION_STEPS = 25

# Labels and the posterior. Tuned, but for the sweeps.
LABEL_SHARPNESS = 2.5  # times the share of noise, is added to the power of labels' shares
LABEL_EVENNESS = 0.45  # times the share of noise, is taken from the power of labels' totals
LABEL_SWEEPS = 30  # of scaling towards those totals
BALANCING_SWEEPS = 3  # towards one vote for each sequenced cell

# Fused Gromov-Wasserstein: novoSpaRc's defaults.
GROMOV_NEIGHBOURS = 5
GROMOV_STRUCTURE = 0.5  # the weight of the geometry against the markers
GROMOV_ENTROPY = 5e-3
GROMOV_STEPS = 20

# Trust. From the leave-one-marker-out r of the tuning data, with true and with shuffled markers.
EVEN_ODDS = 0.5  # the confidence before any marker is left out, and so with a lone one
CHANCE_SD = 0.2  # of one marker's r by chance
USEFUL_R = 0.46  # the mean r of a mapping that is just useful, with many markers and counts without noise
FEW_MARKERS = 3  # with one more than these, half of that r is expected
DISAGREEMENT = 0.5  # the power of a marker's agreement, relative to the median, that is its weight
MISFIT = 0.3  # a site whose markers' cosine is this much below the median has a resemblance of 1/e
