"""What users stored opens, whole, in every later release."""

import json
import re
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pydantic
import pytest
from packaging.version import Version

import embryodb
from embryodb.query.catalog import Catalog
from embryodb.spec.generate import generated
from embryodb.store.choices import roles
from embryodb.store.curation import curated_states
from tests.spec.cases import gathered
from tests.toys import FROZEN, add, assert_valid, files_of, rows

# Arguments that mean something in the frozen atlas, by the macros' parameter names.
ARGUMENTS = {
    "specimen": "'canonical'",
    "canonical": "'canonical'",
    "cell": "'F01'",
    "a": "'F01a'",
    "b": "'F01p'",
    "gene": "'GENE1'",
    "genes": "['gene1', 'gene2']",
    "time": "400",
    "earlier": "340",
    "later": "400",
}
OTHERWISE = {
    "nucleus_features": {"specimen": "'live1'"},
    "deviations": {"specimen": "'live1'"},
    "imputed_clones": {"specimen": "'stain'", "gene": "'other'"},
}


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_every_version_opens_whole(tmp_path, version):
    shutil.unpack_archive(FROZEN / f"{version}.atlas.zip", atlas := tmp_path / "a")
    assert_valid(atlas)
    snapshot = embryodb.open(atlas).snapshot
    for name, expected in json.loads((FROZEN / f"{version}.json").read_text()).items():
        table = snapshot.read(name)
        assert len(table) == expected["rows"] > 0
        sums = {column: np.nansum(table[column].to_numpy().astype(float)) for column in expected["sums"]}
        assert sums == pytest.approx(expected["sums"], abs=1e-2)
    assert embryodb.open_image(atlas, "stack").max() == 205
    assert rows(atlas, "SELECT strain, dose FROM specimens WHERE specimen = 'live0'") == [("wild", 2)]
    embryodb.undo(atlas)
    add(atlas, "new")
    assert_valid(atlas)


def test_version_1_is_migrated_by_the_first_write_and_loses_nothing(v1):
    def meaning():
        atlas = embryodb.open(v1)
        states = [
            [
                np.asarray(one).tolist()
                for one in curated_states(atlas.snapshot, name, atlas.lineage(name), gene)
            ]
            for name, gene in (
                (part["specimen"], part["gene"]) for part in atlas.snapshot.parts("curated_states")
            )
        ]
        names = rows(v1, "SELECT specimen, cell, name FROM cells ORDER BY ALL")
        return states, names, roles(atlas.snapshot, "canonical"), embryodb.validate(v1).notes

    before, files, ids = (
        meaning(),
        files_of(v1),
        {part["id"] for part in embryodb.open(v1).snapshot.by_key.values()},
    )
    assert before[0][0][0] and before[2]
    with pytest.raises(embryodb.EmbryoDBError):
        embryodb.remove(v1, "nobody")
    assert files_of(v1).items() - files.items() <= {(v1 / "locks" / "commit", b"")}
    embryodb.annotate(v1, "stack", replicate="2")
    snapshot = embryodb.open(v1).snapshot
    assert snapshot.manifest["version"] == 2 and ids <= {part["id"] for part in snapshot.by_key.values()}
    assert meaning() == before and snapshot.parts("cell_anchors")
    assert_valid(v1)
    embryodb.undo(v1)
    assert meaning() == before and embryodb.open(v1).snapshot.manifest["version"] == 1


def test_the_schemas_and_the_format_page_follow_from_the_spec():
    for path, text in generated(Path(__file__).parents[2]).items():
        if path.name == "manifest.schema.json" and Version(pydantic.VERSION) < Version("2.10"):
            continue  # under Wine, which runs no release that we support
        assert path.read_text(encoding="utf-8") == text, "run python -m embryodb.spec.generate"


def questions(atlas):
    """For every public view, a query; for every macro, its name and arguments."""
    catalog = Catalog(atlas.snapshot.manifest)
    script = "\n".join(catalog.define(catalog.public))
    macros = dict(re.findall(r"MACRO ([a-z]\w*)\((.*)\) AS TABLE", script))
    for name in re.findall(r"VIEW (\w+)", script):
        yield name, None
    for name, parameters in macros.items():
        values = ARGUMENTS | OTHERWISE.get(name, {}) | dict(gathered("ARGUMENTS")).get(name, {})
        yield (
            name,
            {parameter: values[parameter] for parameter in parameters.split(", ") if ":=" not in parameter},
        )


def same(ours, theirs):
    def settled(found):
        return sorted(repr([round(v, 4) if isinstance(v, float) else v for v in row]) for row in found)

    return settled(ours) == settled(theirs)


@pytest.mark.parametrize("inside", [True, False])
def test_a_stock_duckdb_answers_the_same_after_the_folder_moves(v1, inside, monkeypatch):
    embryodb.gc(v1)  # writes atlas.sql as this release does
    moved = v1.rename(v1.parent / "gene=x it's [1].atlas")
    stock, atlas = duckdb.connect(), embryodb.open(moved)
    if inside:
        monkeypatch.chdir(moved)
    else:
        stock.execute("SET VARIABLE atlas = ?", [str(moved)])
    stock.execute((moved / "atlas.sql").read_text(encoding="utf-8"))
    for name, arguments in questions(atlas):
        query = f"FROM {name}" + (f"({', '.join(arguments.values())})" if arguments else "")
        found = rows(embryodb.open(moved) if inside else atlas, query)  # each must define all that it needs
        assert same(found, stock.execute(query).fetchall()), query


def test_macros_take_columns_as_arguments_whatever_they_are_called(v1):
    atlas = embryodb.open(v1)
    for name, arguments in questions(atlas):
        if arguments and name != "nucleus_features":  # its columns depend on its argument
            expected = rows(atlas, f"FROM {name}({', '.join(arguments.values())})")
            columns = ", ".join(f"{value} AS {parameter}" for parameter, value in arguments.items())
            found = rows(atlas, f"SELECT m.* FROM (SELECT {columns}), {name}({', '.join(arguments)}) m")
            assert same(found, expected), name


def test_the_script_of_an_empty_atlas_loads(toy_atlas, monkeypatch):
    embryodb.undo(toy_atlas, to=0)
    monkeypatch.chdir(toy_atlas)
    stock = duckdb.connect().execute((toy_atlas / "atlas.sql").read_text(encoding="utf-8"))
    assert stock.execute("FROM cells").fetchall() == []
