"""Train segmentation networks. Everything here needs torch."""
