import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embryodb
from embryodb import EmbryoDBError
from embryodb.cli import main
from embryodb.spec.manifest import MANIFEST_RULES
from embryodb.store.parquet import write_file


class Vandal:
    def __init__(self, atlas):
        self.atlas, self.manifest = atlas, json.loads((atlas / "atlas.json").read_text())

    def part(self, table, index=0):
        return self.manifest["tables"][table][index]

    def file(self, table, index=0):
        return self.atlas / self.part(table, index)["path"]

    def rewrite(self, table, change, index=0):
        rows = change(pq.read_table(self.file(table, index), partitioning=None))
        self.part(table, index).update(write_file(self.file(table, index), rows))

    def set(self, table, column, values, index=0):
        self.rewrite(
            table, lambda rows: rows.set_column(rows.column_names.index(column), column, values), index
        )

    def link_out(self, table):
        self.file(table).symlink_to(self.file(table).rename(self.atlas.parent / "outside.parquet"))

    def validate(self):
        (self.atlas / "atlas.json").write_text(json.dumps(self.manifest))
        return embryodb.validate(self.atlas)


CASES = [
    ("schema", lambda v: v.part("cells").pop("stage")),
    ("newest", lambda v: v.manifest.update(commit=1)),
    ("unique", lambda v: v.manifest["tables"]["cells"].append(v.part("cells"))),
    ("current", lambda v: v.part("cells").update(inputs=["gone"])),
    ("file", lambda v: v.file("nuclei").unlink()),
    ("file", lambda v: v.file("cells").write_bytes(v.file("cells").read_bytes()[:200])),
    ("file", lambda v: v.link_out("frames")),
    ("checksum", lambda v: v.part("cells").update(sha256="0" * 64)),
    ("rows", lambda v: v.part("nuclei").update(rows=11)),
    ("columns", lambda v: v.rewrite("nuclei", lambda rows: rows.drop_columns("x"))),
    ("types", lambda v: v.set("nuclei", "x", pa.array(["far"] * 12))),
    ("split", lambda v: v.set("frames", "specimen", pa.array(["a"] * 4 + ["c"]))),
    ("order", lambda v: v.rewrite("nuclei", lambda rows: rows.sort_by("frame"))),
]


@pytest.mark.parametrize(("rule", "damage"), CASES)
def test_damage_to_the_manifest_or_a_file(toy_atlas, rule, damage):
    assert {name for name, _ in CASES} == set(MANIFEST_RULES)
    damage(vandal := Vandal(toy_atlas))
    broken = {violation.rule for violation in vandal.validate().violations}
    assert f"manifest.{rule}" in broken
    if rule in ("file", "columns"):  # and not a flood of rows that refer to what cannot be read
        assert broken <= {f"manifest.{rule}", "manifest.checksum"}


def test_every_broken_rule_is_listed_with_its_rows_in_one_pass(toy_atlas, capsys):
    vandal = Vandal(toy_atlas)
    vandal.set("cells", "parent", pa.array([4, 0, 1, 1, 1, 0, 77], pa.int32()), index=1)
    vandal.set("nuclei", "x", pa.array([float("nan")] * 12, pa.float32()))
    vandal.part("frames")["sha256"] = "0"
    found = {violation.rule: violation for violation in vandal.validate().violations}
    assert {
        "manifest.checksum",
        "cells.no_cycle",
        "cells.parent_exists",
        "cells.intervals",
        "nuclei.finite",
    } <= set(found)
    assert [(row["specimen"], row["cell"]) for row in found["cells.no_cycle"].rows] == [("b", 0), ("b", 6)]
    assert (found["nuclei.finite"].count, len(found["nuclei.finite"].rows)) == (12, 10)
    assert main(["validate", str(toy_atlas)]) == 1
    assert "specimen=b, cell=6, parent=77" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda v: v.manifest.update(version=99, tables=None), "version 99, which is newer .* Upgrade"),
        (lambda v: v.manifest.pop("tables"), "damaged: it lacks 'tables'"),
        (lambda v: v.part("cells").update(path="../../x.parquet"), "not in the atlas's own folders"),
        (lambda v: v.part("cells").update(path="/tables/cells/x.parquet"), "not in the atlas's own folders"),
        (lambda v: v.part("cells").update(path="tables/cells/*.parquet"), "not in the atlas's own folders"),
        (lambda v: v.part("cells").update(path="tables/cells/x'.parquet"), "not in the atlas's own folders"),
        (lambda v: v.manifest["tables"].update({'x"; --': []}), "not a table name"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(toy_atlas, damage, message):
    damage(vandal := Vandal(toy_atlas))
    for use in (vandal.validate, lambda: embryodb.remove(toy_atlas, "a"), lambda: embryodb.gc(toy_atlas)):
        with pytest.raises(EmbryoDBError, match=message):
            use()
