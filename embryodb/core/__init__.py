"""What every stage shares: the lineage, the image, and routines on arrays, graphs and points."""
