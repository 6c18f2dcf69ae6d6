"""A specimen as a networkx graph."""

from typing import Literal

import networkx as nx

from embryodb.core.errors import EmbryoDBError
from embryodb.query.session import Session

# The first column of nodes is their key; the first two of edges are their ends.
_QUERIES = {
    "cells": (
        "SELECT * EXCLUDE (specimen) FROM _cells($1) ORDER BY cell",
        "SELECT parent, cell FROM _stored_cells($1) WHERE parent IS NOT NULL ORDER BY cell",
    ),
    "nuclei": (
        """SELECT n.* EXCLUDE (specimen), c.name FROM _nuclei($1) n JOIN _cells($1) c USING (cell)
        ORDER BY cell, frame""",
        """SELECT source, target, probability FROM _links($1)
        UNION ALL SELECT source, target, 1 FROM _stored_extra_links($1) ORDER BY ALL""",
    ),
}


def to_networkx(session: Session, specimen: str, nodes: Literal["cells", "nuclei"]) -> nx.DiGraph:
    if nodes not in _QUERIES:
        raise EmbryoDBError(f"nodes must be cells or nuclei, not {nodes!r}.")
    points, edges = (session.relation(query, [specimen]) for query in _QUERIES[nodes])
    graph = nx.DiGraph(specimen=specimen)
    of_node, of_edge = points.columns[1:], edges.columns[2:]
    graph.add_nodes_from((key, dict(zip(of_node, rest, strict=True))) for key, *rest in points.fetchall())
    graph.add_edges_from((a, b, dict(zip(of_edge, rest, strict=True))) for a, b, *rest in edges.fetchall())
    return graph
