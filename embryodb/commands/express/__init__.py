"""The `express` command."""
