"""Lineages as tracking programs keep them."""
