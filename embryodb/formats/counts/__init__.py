"""Sequenced cells."""
