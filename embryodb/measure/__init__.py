"""From masks and stains to numbers."""
