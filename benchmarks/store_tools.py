"""One tool's side of benchmarks/store.py: python store_tools.py TOOL write|ask DATA.npz STORE

Each tool starts from the same arrays, and finds all nuclei below one nucleus. Imports are not timed.
"""

import json
import sys
import time


def sql_tool(task):
    import embryodb.atlas

    if task == "write":
        import pandas  # noqa: F401  Arrow imports it on first use

        from embryodb.core.indexing import build_lineage
        from embryodb.store.specimens import Specimen, write_lineage, write_specimen

    def write(data, store):
        lineage = build_lineage(frame=data["frame"], position=data["position"], parent=data["parent"])
        with embryodb.atlas.transaction(store, "import", {}, create=True) as run:
            write_specimen(run, Specimen("embryo", "live"))
            write_lineage(run, "embryo", lineage)

    def ask(atlas, _):
        return len(atlas.sql("SELECT nucleus FROM clone_nuclei('embryo', 0)", output="relation").fetchall())

    return write, embryodb.open, ask


def embryodb_tool(_):
    write, open_atlas, _ = sql_tool("write")
    return (
        write,
        lambda store: open_atlas(store).lineage("embryo"),
        lambda lineage, top: len(lineage.nucleus[lineage.clone(top)].tolist()),
    )


def geff_tool(_):
    import geff
    import networkx
    import numpy as np
    from geff.core_io import write_arrays

    def write(data, store):
        later = np.flatnonzero(data["parent"] >= 0)
        columns = {"t": data["frame"], **dict(zip("xyz", data["position"].T.astype("f4"), strict=True))}
        write_arrays(
            store,
            node_ids=np.arange(len(data["frame"])),
            node_props={name: {"values": values, "missing": None} for name, values in columns.items()},
            edge_ids=np.column_stack([data["parent"][later], later]),
            edge_props={},
            metadata=geff.GeffMetadata(directed=True, node_props_metadata={}, edge_props_metadata={}),
        )

    return (
        write,
        lambda store: geff.read(store)[0],
        lambda graph, top: len(networkx.descendants(graph, top)) + 1,
    )


def lineagetree_tool(_):
    from lineagetree import LineageTree

    def write(data, store):
        before = {
            node: [parent] if parent >= 0 else [] for node, parent in enumerate(data["parent"].tolist())
        }
        times, places = dict(enumerate(data["frame"].tolist())), dict(enumerate(data["position"]))
        LineageTree(predecessor=before, time=times, pos=places).write(f"{store}.lT")

    return (
        write,
        lambda store: LineageTree.load(f"{store}.lT"),
        lambda tree, top: len(tree.get_subtree_nodes(top)),
    )


def tracksdata_tool(_):
    import polars
    from tracksdata.graph import SQLGraph

    def write(data, store):
        graph = SQLGraph("sqlite", store)
        for axis in "xyz":
            graph.add_node_attr_key(axis, polars.Float32, 0.0)
        rows = zip(data["frame"].tolist(), data["position"].tolist(), strict=True)
        graph.bulk_add_nodes(
            [{"t": t, "x": x, "y": y, "z": z} for t, (x, y, z) in rows], list(range(len(data["frame"])))
        )
        links = enumerate(data["parent"].tolist())
        graph.bulk_add_edges(
            [{"source_id": parent, "target_id": node} for node, parent in links if parent >= 0]
        )

    def ask(graph, top):
        count, level = 0, [top]
        while level:
            count += len(level)
            level = [node for below in graph.successors(level).values() for node in below]
        return count

    return write, lambda store: SQLGraph("sqlite", store), ask


def timed(call, *arguments):
    began = time.perf_counter()
    return call(*arguments), time.perf_counter() - began


if __name__ == "__main__":
    tool, task, arrays, store = sys.argv[1:]
    write, load, ask = globals()[f"{tool}_tool"](task)
    if task == "write":
        import numpy

        print(json.dumps(timed(write, dict(numpy.load(arrays)), store)[1]))
    else:
        opened, opening = timed(load, store)
        count, first = timed(ask, opened, 0)
        print(json.dumps([count, opening + first, min(timed(ask, opened, 0)[1] for _ in range(3))]))
