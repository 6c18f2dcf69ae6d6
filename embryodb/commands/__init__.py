"""Everything that reads or writes an atlas. Each command is a module or a package of its own name."""
