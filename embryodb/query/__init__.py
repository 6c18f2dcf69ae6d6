"""SQL over a snapshot. Each view and macro is a file in `sql/`, named after it."""
