"""The `map-scrna` command."""
