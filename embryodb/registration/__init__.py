"""Match a fixed specimen's nuclei to the cells of another specimen."""
