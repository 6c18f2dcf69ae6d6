"""A simulated study with known truth, taken from its images to its answers."""
