"""The napari plugin. `layers` and `reader` need neither napari nor Qt."""
