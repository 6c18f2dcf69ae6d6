"""Rows for the tables of proofreading, which version 1 lacks."""

ROWS = [
    "INSERT INTO curated_nuclei VALUES ('live0', 1, 0, 'added', '7', 0, 1, 2, 3, 0.5)",
    "INSERT INTO curated_matches VALUES ('stain', 'canonical', '7', 'F1')",
    "INSERT INTO reviews VALUES ('live0', '7', 'link')",
]
