"""A specimen as an xarray Dataset or a networkx graph."""

from collections import Counter
from typing import Any, Literal

import duckdb
import networkx as nx
import numpy as np
import xarray as xr

from embryodb.core.errors import EmbryoDBError
from embryodb.query.session import Session
from embryodb.store.snapshot import Snapshot
from embryodb.store.specimens import read_lineage, read_specimen

_BY_GENE = {"expression_scores": ("value", "score"), "expression_states": ("state", "probability")}


def to_xarray(session: Session, snapshot: Snapshot, specimen: str) -> xr.Dataset:
    about, lineage = read_specimen(snapshot, specimen), read_lineage(snapshot, specimen)
    cells = lineage.cells
    length = "micrometre" if about.space_calibrated else "voxel"
    duration = {"units": "minute" if about.time_calibrated else "frame"}
    variables: dict[str, Any] = {
        "position": (("nucleus", "axis"), lineage.position, {"units": length}),
        "nucleus_cell": ("nucleus", lineage.cell),
        "nucleus_frame": ("nucleus", lineage.frame),
        "nucleus_time": ("nucleus", lineage.time, duration),
        "source_id": ("nucleus", lineage.source_ids.to_numpy(zero_copy_only=False)),
        **{
            name: ("cell", getattr(cells, name))
            for name in ("parent", "root", "generation", "subtree_end", "fate", "given_name")
        },
    }
    if lineage.volume is not None:
        variables["volume"] = ("nucleus", lineage.volume, {"units": f"{length}^3"})

    genes = sorted(
        {
            key.gene: part["gene"]
            for key, part in snapshot.by_key.items()
            if key.gene and key.specimen == specimen
        }.values()
    )
    for table, columns in _BY_GENE.items() if genes else ():
        selected = ", ".join(["list_position($2, gene) - 1 AS gene", "nucleus", *columns])
        query = f"SELECT {selected} FROM {table} WHERE specimen = $1"
        rows = session.relation(query, [specimen, genes]).fetchnumpy()
        for column in columns if len(rows["gene"]) else ():
            values = np.full((len(lineage), len(genes)), np.nan, np.float32)
            values[lineage.rows_of(rows["nucleus"]), rows["gene"]] = np.ma.filled(
                rows[column].astype(np.float32), np.nan
            )
            variables[column] = (("nucleus", "gene"), values)

    coordinates = {
        "nucleus": lineage.nucleus,
        "cell": np.arange(len(cells)),
        "name": ("cell", cells.name),
        "nucleus_name": ("nucleus", cells.name[lineage.cell]),
        "frame": lineage.frames,
        "time": ("frame", lineage.times, duration),
        "axis": list("xyz"),
        "gene": genes,
    }
    dataset = xr.Dataset(variables, coordinates, {"specimen": specimen, "kind": about.kind})
    return dataset.set_xindex("name").set_xindex("nucleus_name")


# Nodes, whose first column is their key, and edges.
_QUERIES = {
    "cells": (
        "SELECT * EXCLUDE (specimen) FROM _cells($1) ORDER BY cell",
        "SELECT parent AS source, cell AS target FROM _stored_cells($1) WHERE parent IS NOT NULL ORDER BY cell",
    ),
    "nuclei": (
        """SELECT n.* EXCLUDE (specimen), c.name FROM _nuclei($1) n JOIN _cells($1) c USING (cell)
        ORDER BY cell, frame""",
        """SELECT source, target, probability FROM _links($1)
        UNION ALL SELECT source, target, 1 FROM _stored_extra_links($1) ORDER BY ALL""",
    ),
}


class _Attributes(dict[str, object]):
    """NULLs are left out, as GraphML and GEXF cannot hold them, and read as None."""

    def __missing__(self, key: str) -> None:
        return None


class LineageGraph(nx.DiGraph):
    node_attr_dict_factory = edge_attr_dict_factory = _Attributes


def to_networkx(session: Session, specimen: str, nodes: Literal["cells", "names", "nuclei"]) -> nx.DiGraph:
    if nodes not in (*_QUERIES, "names"):
        raise EmbryoDBError(f"nodes must be cells, names or nuclei, not {nodes!r}.")
    queries = _QUERIES["cells" if nodes == "names" else nodes]
    points, edges = (_records(session.relation(query, [specimen])) for query in queries)
    graph = LineageGraph(specimen=specimen)
    graph.add_nodes_from((next(iter(point.values())), point) for point in points)
    graph.add_edges_from((edge.pop("source"), edge.pop("target"), edge) for edge in edges)
    if nodes != "names":
        return graph
    uses = Counter(point.get("name") for point in points)
    names = {point["cell"]: point["name"] for point in points if "name" in point and uses[point["name"]] == 1}
    return nx.relabel_nodes(graph, names)


def _records(relation: duckdb.DuckDBPyRelation) -> list[dict[str, Any]]:
    columns = relation.columns
    return [
        {column: value for column, value in zip(columns, row, strict=True) if value is not None}
        for row in relation.fetchall()
    ]
