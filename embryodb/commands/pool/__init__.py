"""The `pool` command."""
