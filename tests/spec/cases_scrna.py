"""Rows for the sequencing tables that version 1 lacks."""

ROWS = ["INSERT INTO scrna_posteriors SELECT specimen, frame, 1, [0, 1], [0.75, 0.25] FROM scrna_mappings"]
BREAKS = {
    "scrna_posteriors.posterior_sums_to_one": [
        "UPDATE scrna_posteriors SET probabilities = [0.5, 0.25]",
        "UPDATE scrna_posteriors SET probabilities = [1]",
    ]
}
