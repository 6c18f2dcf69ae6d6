"""The mapping's constants.

"Tuned" means chosen by a coordinate search on the tuning data of `testbed.scrna_*`: one half of Packer et al.'s
cells and the fly blastoderm, with draws of markers below 100. Sizes bound time and memory, and are not tuned.
"""

from typing import NamedTuple

# Sizes
MOST_PROFILES = 2000  # further sequenced cells are grouped by k-means
MOST_SITES = 4000  # further imaged cells take after the nearest of these
SAMPLE = 10_000  # sequenced cells from which genes and components are chosen
VARIABLE_GENES = 2000  # Seurat's and scanpy's custom
ABUNDANCE_BINS = 20  # within which genes' variances are compared; the same custom
PROBE_GENES = 200  # on which reliability is measured
COARSE_SIZE = 200  # regions, and groups of profiles, of the coarse problem
MOST_NEIGHBOURS = 90  # of a site
MOST_FOLDS = 8  # of markers, in cross-validation
COUPLING_ENTRIES = 250_000  # that are stored of the coupling or the posterior, ...
FEWEST_PARTNERS = 96  # ... unless that leaves a row fewer than these
LEAST_WEIGHT = 0.005  # of a stored entry, as a share of its row's largest
LENDERS = 3  # sites that a cell beyond MOST_SITES takes after

# Sequenced cells. Tuned, but for the first two.
FEWEST_GENES = 30  # whose total tells the depth of sequencing
SCALE_FLOOR = 0.001  # of a gene's SD, as a share of the mean SD
POWER = 1 / 3  # to which counts are raised
GENE_SCALING = 0.75  # genes are divided by this power of their SD
COMPONENTS = 50
WHITENING = 0.15  # components are divided by this power of their variance
DIFFUSION_COMPONENTS = 12
DIFFUSION_DAMPING = 0.001  # keeps the slowest mode's weight finite
NEIGHBOURS = 12  # of a profile
RIDGE = 3.0  # of a marker's regression on the other genes, in mean variances of a gene
REGRESSION_SHARE = 0.75  # of what a marker borrows; the rest is from neighbours
MARKER_POWER = (0.5, 3.0)  # of denoised markers, at these two ...
MARKER_POWER_AT = (0.3, 0.9)  # ... reliabilities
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
KINSHIP_DECAY = 2.0  # divisions over which a relative's weight falls by e
MARKER_BLEND = 0.7  # of a marker with its neighbours' mean, if they predict it perfectly
MARKER_SCALING = 0.5  # markers are divided by this power of their SD
BLUR = 1.7  # steps of smoothing of the result, at a coherence and a reliability of 1
BLUR_STEP = 0.7  # the most that one step takes from neighbours
EDGE = 2.0  # nats that a neighbour's weight loses there for a unit of squared distance in markers
REPORTER_LAG = 0.25  # the share of a cell's marker that is read in its daughters
BRIGHT_QUANTILE = 0.98  # of a gene's levels, from which it is fully on
LEVEL_POWER = 0.5  # of a level's share of that
LEAST_CONTRAST = 0.3  # between a usable marker's extremes, from 0 to 1
SPAN = 0.5  # cell cycles on either side of the stage
AGE_ERROR = 0.5  # cell cycles: the SD of a stated age
LEAST_SITE_MASS = 0.05  # as a share of the mean


class Weights(NamedTuple):
    """Both are multiplied by the signal-to-noise ratio of the sequenced cells."""

    field: float  # of the cosine between a profile and the field
    mass: float  # of the Kullback-Leibler divergence from the profiles' masses


# Transport. Tuned.
MARKER_WEIGHT = 6.0  # of the cosine between markers, over the share of variance that is noise
SEARCH = Weights(field=10.0, mass=60.0)
REFINEMENT = Weights(field=9.0, mass=3.0)
LOOSE = Weights(field=6.0, mass=0.5)  # to test for populations that the specimen lacks
LEAST_GAIN = 0.04  # in the markers' mean cosine, that shedding mass must give, ...
CHANCE_GAIN = 0.3  # ... with this over their number
CLEAN = 0.8  # the reliability from which that gain counts in full: below the fly's, above the worm's
MIXTURE_VARIANCE = 0.1  # of a site's standardised marker about its profile's, over the number of markers
MIXTURE_HOPS = 3  # between similar groups of profiles, over which the mixture's weights are smoothed
MIXTURE_ROUNDS = 30  # of expectation maximisation
MIXTURE_FREEDOM = 0.85  # the power of the weights in each round, which draws them towards the given masses
SMOOTH = 0.6  # the markers' mean correlation with their neighbours', from which the field has its full weight
SWEEPS = 6  # of Sinkhorn's scaling, for each field
BALANCING_SWEEPS = 3  # towards one vote for each sequenced cell, for labels and the posterior
REGION_SHARES = (0.2, 0.1, 0.05, 0.025, 0.012)  # of the embryo, over which the coarse field is averaged
SITE_COUNTS = (30, 15, 10)  # of neighbours, over which the full field is
STARTS = 9  # and the mirror images of the best
UNANIMOUS = 4  # if this many end alike, the rest are not tried
ALIKE = 0.75  # the least cosine between two fields of one arrangement
RIVALRY = 0.004  # a start whose score is lower by this share counts 1/e times as much
RIVALRY_POWER = 0.4  # of the arrangements' odds, when their agreement is judged
LEAST_ODDS = 0.03  # of an arrangement that is solved in full
MOST_ARRANGEMENTS = 3

# Fused Gromov-Wasserstein: novoSpaRc's defaults.
GROMOV_NEIGHBOURS = 5
GROMOV_STRUCTURE = 0.5  # the weight of the geometry against the markers
GROMOV_ENTROPY = 5e-3
GROMOV_STEPS = 20

# Trust. From the leave-one-marker-out r of the tuning data, with true and with shuffled markers.
EVEN_ODDS = 0.5  # the confidence before any marker is left out, and so with a lone one
CHANCE_SD = 0.2  # of one marker's r by chance
USEFUL_R = 0.3  # the mean r of a mapping that is just useful, with many markers
FEW_MARKERS = 3  # with one more than these, half of that r is expected
DISAGREEMENT = 0.7  # the power of a marker's agreement, relative to the median, that is its weight
LABEL_SHARPNESS = 1.5  # times the share of noise, is added to the power of labels' shares; for calibration
MISFIT = 0.3  # a site whose markers' cosine is this much below the median has a resemblance of 1/e
