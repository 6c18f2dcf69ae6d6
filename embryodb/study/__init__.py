"""A whole study from one file: what it says, what is left to do, and doing it."""
