"""Rows for the expression tables that version 1 lacks."""

ROWS = [
    "INSERT INTO expression_knots SELECT specimen, gene, cell, first_frame, 5, 1, 2, 1 FROM expression_spans",
]
