"""From measured intensities to expression states on a lineage tree."""
