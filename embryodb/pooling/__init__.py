"""Pool embryos of one species into a canonical one. `stage.pool` is the command."""
