"""Link nuclei into lineage trees."""
