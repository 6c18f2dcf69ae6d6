"""The commands that look after an atlas, as opposed to adding results to it."""
