"""Gene expression: measured values to scores, and scores to states and levels on a lineage."""
