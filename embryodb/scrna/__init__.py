"""Map sequenced cells onto a lineage by optimal transport. `mapping.map_cells` is the entry point."""
