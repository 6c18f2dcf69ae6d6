"""Pass a specimen's annotations, from its curation and its source's tags, up and down its tree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from embryodb.core.arrays import Ints, Texts, best_of
from embryodb.core.forest import child_counts, climb
from embryodb.core.lineage import Lineage
from embryodb.core.names import mother_name, standard_name
from embryodb.spec import Key
from embryodb.store.curation import curated_cells
from embryodb.store.snapshot import Snapshot

if TYPE_CHECKING:
    from embryodb.store.transaction import Transaction


def resolve_annotations(run: "Transaction", specimen: str, lineage: Lineage) -> list[str]:
    """Store the annotations of a lineage that has its features and stored names.

    Returns:
        The systematic names that are annotated, but are not related to any of its cells.
    """
    values: dict[str, dict[int, str]] = defaultdict(dict, _tags(lineage))
    curated = run.read(Key("curated_annotations", specimen))
    named = run.read(Key("named_annotations", specimen))
    parent, nodes = lineage.cells.parent, dict[str, int]()
    if len(named):
        names, renamed = lineage.cells.name.copy(), run.read(Key("cell_names", specimen))
        names[renamed["cell"].to_numpy()] = renamed["name"].to_numpy()
        parent, nodes = extended_tree(parent, names, named["name"].to_pylist())
    placed = [nodes.get(name, -1) for name in named["name"].to_pylist()]
    found = curated_cells(lineage, curated).tolist() if len(curated) else []
    for rows, cells in ((named, placed), (curated, found)):
        for row, cell in zip(rows.to_pylist(), cells, strict=True):
            if cell >= 0:
                values[row["key"]][cell] = row["value"]
    tables = []
    for key, given in sorted(values.items()):
        cell, value, share = shares(parent, given)
        rows = pa.table({"cell": cell, "key": pa.repeat(key, len(cell)), "value": value, "share": share})
        tables.append(rows.filter(cell < len(lineage.cells)))
    if tables:
        run.put("annotations", pa.concat_tables(tables), specimen=specimen, inputs=[Key("cells", specimen)])
    else:
        run.delete(Key("annotations", specimen))
    return sorted(set(named["name"].to_pylist()) - nodes.keys())


def has_annotations(snapshot: Snapshot, specimen: str | None = None) -> bool:
    """Whether a specimen, or else any, has annotations of its own or from its reference file."""
    return any(snapshot.parts(table, specimen) for table in ("annotations", "reference_annotations"))


def _tags(lineage: Lineage) -> Iterator[tuple[str, dict[int, str]]]:
    """Each cell's commonest value of each text feature, unless that is alike in all nuclei or differs in most."""
    for key, texts in lineage.features.items():
        if texts.type != pa.string() or key.lower() == "name":
            continue
        coded = texts.dictionary_encode()
        code, count = coded.indices.fill_null(-1).to_numpy(), len(coded.dictionary)
        tagged = code >= 0
        if count and count + (not tagged.all()) > 1 and count <= max(tagged.sum() / 2, 1):
            of_nuclei = lineage.cell[tagged].astype(np.int64) * count + code[tagged]
            pairs, nuclei = np.unique(of_nuclei, return_counts=True)
            cell, value = np.divmod(pairs[best_of(pairs // count, nuclei)], count)
            yield key, dict(zip(cell.tolist(), coded.dictionary.take(value).to_pylist(), strict=True))


def extended_tree(parent: Ints, names: Texts, wanted: Iterable[str]) -> tuple[Ints, dict[str, int]]:
    """A forest with the ancestors and descendants that systematic names imply, and the node of each name in it."""
    parents, nodes = parent.tolist(), dict[str, int]()
    for cell, name in enumerate(names):
        if name and (standard := standard_name(name)):
            nodes.setdefault(standard, cell)

    def add(name: str, mother: int) -> int:
        nodes[name] = len(parents)
        parents.append(mother)
        return nodes[name]

    for name, node in list(nodes.items()):
        while parents[node] < 0 and (mother := mother_name(name)):
            parents[node] = nodes[mother] if mother in nodes else add(mother, -1)
            name, node = mother, parents[node]
    divided, first_descendant = set(parents), len(parents)
    for name in wanted:
        line = [name]
        while line[-1] not in nodes and (mother := mother_name(line[-1])):
            line.append(mother)
        if line[-1] in nodes and nodes[line[-1]] not in divided:
            for mother, daughter in zip(line[:0:-1], line[-2::-1], strict=True):
                add(daughter, nodes[mother])
    # A daughter that was added has a sister, though no row may speak of her.
    mothers, daughters = np.unique(np.array(parents[first_descendant:], int), return_counts=True)
    return np.append(parents, mothers[daughters == 1]), nodes


def shares(parent: Ints, given: Mapping[int, str]) -> tuple[Ints, pa.Array, np.ndarray]:
    """Nodes, values, and the share of each node's leaves that have the value.

    A leaf has its own value, or else its nearest ancestor's. A node that was given a value has that alone.
    """
    count, coded = len(parent), pa.array(list(given.values()), pa.string()).dictionary_encode()
    code = np.full(count, -1)
    code[list(given)] = coded.indices.to_numpy()
    node: Ints = np.flatnonzero(child_counts(parent) == 0)
    value = code[climb(np.where(code < 0, parent, -1))[0][node]]
    pairs, leaves = [], np.zeros(count)
    while len(node):
        np.add.at(leaves, node, 1)
        pairs.append((value * count + node)[(value >= 0) & (code[node] < 0)])
        node, value = parent[node][parent[node] >= 0], value[parent[node] >= 0]
    pair, hits = np.unique(np.concatenate(pairs), return_counts=True)
    value, node = np.divmod(pair, count)
    own = np.flatnonzero(code >= 0)
    share = np.append(hits / leaves[node], np.ones(len(own)))
    return np.append(node, own), coded.dictionary.take(np.append(value, code[own])), share
