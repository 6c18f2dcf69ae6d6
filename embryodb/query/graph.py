"""A specimen as a networkx graph."""

from collections import Counter
from typing import Any, Literal

import duckdb
import networkx as nx

from embryodb.core.errors import EmbryoDBError
from embryodb.query.session import Session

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
