"""Imports point one way, and algorithms are independent of each other and of the atlas."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import embryodb

PACKAGE = Path(embryodb.__file__).parent
ROOT = Path(__file__).parents[1]
ALGORITHMS = {"segmentation", "tracking", "pooling", "registration", "expression", "scrna", "comparison"}
FOUNDATION = {"core", "measure"}
EXCEPTIONS = {("pooling.fixed", "registration"), ("tracking.joint", "segmentation")}
# A package may import from its own layer and from those before it.
LAYERS = [
    {"core"},
    {"measure", "spec"},
    {*ALGORITHMS, "simulate", "formats"},
    {"store"},
    {"query"},
    {"atlas"},
    {"commands", "plotting", "viewer"},
    {"napari"},
    {"cli", "__main__"},
]


def layer(package):
    return next(index for index, packages in enumerate(LAYERS) if package in packages)


def named_in(source):
    """What a file imports, also inside functions, and the dotted names in its strings."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"\w+(\.\w+)+(:\w+)?", str(node.value)):
            yield "embryodb." + str(node.value).partition(":")[0].removeprefix("embryodb.")


@pytest.fixture(scope="module")
def sources():
    """The text of each module, by a name such as "store.files"."""
    return {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path.read_text(
            "utf-8"
        )
        for path in PACKAGE.rglob("*.py")
        if path != PACKAGE / "__init__.py"
    }


@pytest.fixture(scope="module")
def imports(sources):
    """Each pair of a module and another package that it imports from."""
    return {
        (module, name.split(".")[1])
        for module, source in sources.items()
        for name in named_in(source)
        if name.startswith("embryodb.") and name.removeprefix("embryodb.") in sources
        if name.split(".")[1] != package_of(module)
    }


def package_of(module):
    return module.partition(".")[0]


def test_imports_by_string_are_seen():
    assert "embryodb.core.files" in set(named_in('import_module("embryodb.core.files")'))
    assert "embryodb.core.files" in set(named_in('WRITER = "core.files:write"'))


def test_no_module_imports_from_a_higher_layer(imports):
    assert sorted(pair for pair in imports if layer(pair[1]) > layer(package_of(pair[0]))) == []


@pytest.mark.parametrize("package", sorted(ALGORITHMS))
def test_an_algorithm_imports_only_the_foundation(package, imports, sources):
    outside = {pair for pair in imports if package_of(pair[0]) == package and pair[1] not in FOUNDATION}
    assert (
        sorted(pair for pair in outside if (".".join(pair[0].split(".")[:2]), pair[1]) not in EXCEPTIONS)
        == []
    )
    computed = [name for name in sources if re.search(r"import_module|__import__", sources[name])]
    assert [name for name in computed if package_of(name) in {package, *FOUNDATION}] == []


def test_no_packages_import_each_other(imports):
    packages = defaultdict(set)
    for module, other in imports:
        packages[package_of(module)].add(other)
    order = list(TopologicalSorter(packages).static_order())  # a CycleError names the cycle
    assert set(packages) <= set(order)


@pytest.mark.parametrize(
    ("folder", "barred"),
    [
        ("embryodb", {"tests", "benchmarks", "testbed"}),
        ("testbed", {"tests", "benchmarks"}),
        ("tests", {"benchmarks"}),
        ("benchmarks", {"tests"}),
        ("recipes", {"tests", "benchmarks"}),
    ],
)
def test_tests_and_benchmarks_share_only_the_testbed(folder, barred):
    found = {
        (path.name, name)
        for path in (ROOT / folder).rglob("*.py")
        for name in named_in(path.read_text("utf-8"))
        if package_of(name) in barred
    }
    assert found == set()
