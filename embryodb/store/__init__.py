"""Snapshots, commits and locks. Import from the modules: most of them load Arrow, and readers need not."""
