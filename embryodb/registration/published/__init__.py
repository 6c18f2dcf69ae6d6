"""Published methods that match two clouds of nuclei. Only the learned ones load torch."""

from embryodb.registration.published.methods import METHODS, Matched, match_clouds, stage_by_count

__all__ = ["METHODS", "Matched", "match_clouds", "stage_by_count"]
