"""Every rule holds in a valid atlas, and has a case that breaks it."""

import shutil

import duckdb
import pytest

import embryodb
from embryodb.spec import TABLES
from embryodb.spec.model import rules_of
from tests.spec.cases import gathered
from tests.toys import FROZEN

LIVE = "specimen = 'live0'"
OWN = {
    "frames.time_runs_forward": [f"UPDATE frames SET time = 0 WHERE {LIVE} AND frame = 3"],
    "frames.fixed_has_one": ["INSERT INTO frames VALUES ('stain', 99, 99)"],
    "cells.no_cycle": [
        f"UPDATE cells SET parent = 1 WHERE {LIVE} AND cell = 0",
        "UPDATE cells SET parent = cell",
    ],
    "cells.one_parent": [
        f"INSERT INTO cells SELECT * REPLACE (NULL AS parent) FROM cells WHERE {LIVE} AND cell = 1"
    ],
    "cells.time_runs_forward": [
        f"UPDATE cells SET first_frame = 0 WHERE {LIVE} AND cell = 1",
        "UPDATE cells SET last_frame = first_frame - 1 WHERE specimen = 'stain'",
    ],
    "cells.ancestry": [
        f"UPDATE cells SET {column} = 9 WHERE {LIVE} AND cell = 1" for column in ("root", "generation")
    ],
    "cells.intervals": [
        f"UPDATE cells SET subtree_end = subtree_end + 1 WHERE {LIVE} AND cell = 0",
        f"UPDATE cells SET parent = 0 WHERE {LIVE} AND cell = (SELECT max(cell) FROM cells WHERE {LIVE})",
        "DELETE FROM cells WHERE specimen = 'stain' AND cell = 0",
    ],
    "cells.fate": ["UPDATE cells SET fate = 'end'", "UPDATE cells SET fate = 'division'"],
    "cells.lifetime": [f"DELETE FROM nuclei WHERE {LIVE} AND frame = 0"],
    "nuclei.one_per_frame": [f"UPDATE nuclei SET frame = 0 WHERE {LIVE} AND cell = 1"],
    "nuclei.positions": [
        "UPDATE nuclei SET z = NULL",
        f"UPDATE nuclei SET x = NULL, y = NULL, z = NULL WHERE {LIVE} AND cell = 0",
    ],
    "nuclei.unique_source_id": ["UPDATE nuclei SET source_id = 'a' WHERE source_id = 'b'"],
    "nuclei.unique_label": ["UPDATE nuclei SET label = 1 WHERE label = 2"],
    "contacts.ordered": ["UPDATE contacts SET cell_a = cell_b"],
    "transforms.invertible": [
        f"UPDATE transforms SET matrix = {matrix}"
        for matrix in (
            [1, 2, 3, 0, 2, 4, 6, 0, 0, 0, 1, 0, 0, 0, 0, 1],
            [0] * 15 + [1],
            [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 1, 0, 0, 1],
            [1, 0, 0, 1],
        )
    ],
    "transforms.spline_grid": [
        "UPDATE transforms SET spline = [0, 0, 0]",
        "UPDATE transforms SET spline_spacing = [1, 0, 1]",
    ],
    "time_warps.time_runs_forward": ["UPDATE time_warps SET target_time = -time"],
    "matches.probabilities_sum": [
        "INSERT INTO matches SELECT * REPLACE (9 AS rank, 0.5 AS probability) FROM matches"
    ],
    "expression_spans.runs_forward": ["UPDATE expression_spans SET last_frame = first_frame - 1"],
    "scrna_coupling.coupling_is_a_mixture": [
        "UPDATE scrna_coupling SET profiles = [1], weights = [0.5]",
        "UPDATE scrna_coupling SET profiles = [9999], weights = [1]",
    ],
    "meshes.triangles": [
        "UPDATE meshes SET faces = [0, 1, 999999]",
        "UPDATE meshes SET vertices = vertices[2:]",
    ],
    "scrna_genes.one_level_for_each_profile": ["UPDATE scrna_genes SET levels = levels[2:]"],
}


def breakages(table, rule):
    def each(cases):
        return [f'UPDATE {table.name} SET "{column}" = {value} WHERE rowid = 0' for column, value in cases]

    if rule.name == "required":
        return each((column.name, "NULL") for column in table.columns if not column.nullable)
    if rule.name == "finite":
        floats = [column for column in table.columns if column.type.startswith(("FLOAT", "DOUBLE"))]
        return each(
            (c.name, f"[1, '{bad}'::FLOAT]" if "[" in c.type else f"'{bad}'")
            for c in floats
            for bad in ("nan", "inf")
        )
    if rule.name == "range":
        bounds = [
            (c.name, b, step) for c in table.columns for b, step in zip(c.bounds or (), (-1, 1), strict=False)
        ]
        outside = [(name, bound + step) for name, bound, step in bounds if bound is not None]
        return each(outside + [(column.name, "'other'") for column in table.columns if column.values])
    if rule.name == "key":
        return [f"INSERT INTO {table.name} FROM {table.name} LIMIT 1"]
    for reference in table.references:
        if rule.name == f"{reference.columns[-1]}_exists":
            return each([(reference.columns[-1], "'-77'")])
    return (OWN | dict(gathered("BREAKS")))[f"{table.name}.{rule.name}"]


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    shutil.unpack_archive(FROZEN / "v1.atlas.zip", folder := tmp_path_factory.mktemp("v1"))
    snapshot, connection = embryodb.open(folder).snapshot, duckdb.connect()
    for name in TABLES:
        connection.from_arrow(snapshot.read(name)).create(name)
    for insert in gathered("ROWS"):
        connection.execute(insert)
    return connection


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_each_rule_holds_and_can_be_broken(tables, table):
    rules = rules_of(table)
    assert len({rule.name for rule in rules}) == len(rules)
    for rule in rules:
        queries = {rule.sql, rule.screen or rule.sql}
        assert not any(tables.execute(query).fetchall() for query in queries), rule.name
        assert breakages(table, rule)
        for change in breakages(table, rule):
            tables.begin().execute(change)
            found = all(tables.execute(query).fetchall() for query in queries)
            tables.rollback()
            assert found, f"{rule.name} misses: {change}"
