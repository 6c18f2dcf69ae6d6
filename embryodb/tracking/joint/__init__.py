"""Joint segmentation and tracking: choose among overlapping candidates by their links, and mend the masks."""
