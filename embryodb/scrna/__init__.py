"""Couple sequenced cells to an imaged specimen, and impute the genes that were not stained."""
