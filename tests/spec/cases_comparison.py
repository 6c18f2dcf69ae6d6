"""Rows for the tables of `compare`, which version 1 lacks."""

TEST = "'strain', 'mutant', 'cell', 'Ea', 'cycle_length', NULL"
ROWS = [
    "INSERT INTO comparisons VALUES ('strain', 'mutant', 'wt', 'strain', NULL, NULL, ['a'], ['b'], false, NULL)",
    f"INSERT INTO differences VALUES ({TEST}, 1, 1, 20, 40, -1, -1.5, -0.5, 0.01, 0.02)",
    f"INSERT INTO difference_values VALUES ({TEST}, [20, 40])",
    "INSERT INTO fate_changes VALUES ('strain', 'mutant', 'E', 'MS', 0.9, 3, NULL, 0)",
    "INSERT INTO compared_cells VALUES ('strain', 'mutant', false, 'Ea', NULL, 0, 20, false, 1, 2, 3)",
]
BREAKS = {"differences.interval": ["UPDATE differences SET effect = 0"]}
