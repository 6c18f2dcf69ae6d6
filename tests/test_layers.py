"""Imports point one way."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import embryodb

PACKAGE = Path(embryodb.__file__).parent
STAGES = None  # all that is not listed
# A module may import from its own layer and from those before it.
LAYERS = [
    {"errors", "text", "options", "cluster", "ilp"},
    {"spec", "lineage"},
    {"arrays", "geometry", "graphs", "mapped"},
    {"store"},
    {"query", "formats"},
    {"atlas"},
    STAGES,
    {"study"},
    {"demonstration", "napari"},
    {"cli", "__main__"},
]


def layer(name):
    return next(
        (index for index, names in enumerate(LAYERS) if names and name in names), LAYERS.index(STAGES)
    )


def imported_by(source):
    """The modules that a file names, also inside functions. `from a import b` gives both a and a.b."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """For each of our modules, as a tuple such as ("store", "files"), those of ours that it imports."""
    files = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}
    files = {name[:-1] if name[-1] == "__init__" else name: path for name, path in files.items()}
    del files[()]  # which loads the public functions when they are asked for
    named = {name: imported_by(path.read_text(encoding="utf-8")) for name, path in files.items()}
    return {
        name: {tuple(one.split(".")[1:]) for one in modules if one.startswith("embryodb.")} & files.keys()
        for name, modules in named.items()
    }


def test_no_module_imports_from_a_higher_layer(imports):
    upward = [(one, other) for one in imports for other in imports[one] if layer(other[0]) > layer(one[0])]
    assert upward == []


def test_every_listed_layer_exists(imports):
    assert {name for names in LAYERS if names for name in names} <= {name[0] for name in imports}


def test_no_packages_import_each_other(imports):
    packages = defaultdict(set)
    for one, others in imports.items():
        packages[one[0]] |= {other[0] for other in others} - {one[0]}
    order = list(TopologicalSorter(packages).static_order())  # a CycleError names the cycle
    assert set(order) == set(packages)
