"""Find nuclei and touching cells in images."""
