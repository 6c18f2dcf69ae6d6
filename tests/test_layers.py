"""Imports point one way."""

import ast
from pathlib import Path

import embryodb

PACKAGE = Path(embryodb.__file__).parent
# A module may import from its own layer and from those before it. All that is not listed is a stage.
LAYERS = [
    {"errors", "text", "cluster", "ilp", "options"},
    {"spec", "lineage"},
    {"arrays", "geometry", "graphs", "mapped"},
    {"store"},
    {"query", "formats"},
    {"atlas"},
    None,
    {"study"},
    {"demonstration", "napari"},
    {"cli", "__main__"},
]


def layer(name):
    return next((index for index, names in enumerate(LAYERS) if names and name in names), LAYERS.index(None))


def test_no_module_imports_from_a_higher_layer():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            modules += [node.module] if isinstance(node, ast.ImportFrom) else []
            for module in modules:
                if module.startswith("embryodb.") and layer(module.split(".")[1]) > layer(own):
                    upward.append(f"{path.relative_to(PACKAGE)} imports {module}")
    assert upward == []
