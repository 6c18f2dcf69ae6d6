"""Differences between embryos of a condition and their controls."""
