"""The `register` command."""
