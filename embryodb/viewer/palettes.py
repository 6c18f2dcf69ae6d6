"""Colours that stay apart under the common kinds of colour blindness, as sRGB hexadecimal."""

# Paul Tol's "muted" scheme, for founders and other categories.
CATEGORIES = (
    "#CC6677",
    "#332288",
    "#DDCC77",
    "#117733",
    "#88CCEE",
    "#882255",
    "#44AA99",
    "#999933",
    "#AA4499",
)

# Okabe and Ito's scheme, indexed by which of up to three genes are on: 1, 2 and 4, added up.
GENES = ("#D4D7DC", "#D55E00", "#0072B2", "#CC79A7", "#009E73", "#F0E442", "#56B4E9", "#222222")

# Even steps along viridis, by van der Walt and Smith, for amounts.
AMOUNTS = ("#440154", "#472D7B", "#3B528B", "#2C728E", "#21918C", "#28AE80", "#5EC962", "#ADDC30", "#FDE725")

# From less through none to more, after Brewer's "RdBu".
EFFECTS = ("#2166AC", "#67A9CF", "#E6E6E6", "#EF8A62", "#B2182B")

NEUTRAL = "#8A919C"  # a cell that is in no category
MISSING = "#EDE0BC"  # nothing is known
