"""Other people's readers, run in their own environment: `python formats_peers.py READER FILE [--graph]`.

With --graph, the last line printed is JSON: nodes as [frame, x, y, z], and links as pairs of their indices.
"""

import json
import sys
import tempfile


def read_lineagetree(path):
    from lineagetree import read_from_mamut_xml

    tree = read_from_mamut_xml(path)
    nodes = ((node, (tree.time[node], *tree.pos[node])) for node in tree.nodes)
    return nodes, ((node, later) for node in tree.nodes for later in tree.successor[node])


def read_pycellin(path):
    import pycellin

    graphs = pycellin.load_TrackMate_XML(path).get_cell_lineages()
    keys = ("FRAME", "cell_x", "cell_y", "cell_z")
    nodes = ((node, [has[key] for key in keys]) for graph in graphs for node, has in graph.nodes(data=True))
    return nodes, (link for graph in graphs for link in graph.edges)


def read_geff(path):
    import geff
    from geff.validate.data import ValidationConfig

    checks = ValidationConfig(graph=True, sphere=True, lineage=True, tracklet=True)
    return _networkx(geff.read(path, data_validation=checks)[0])


def read_geff_converter(path):
    from geff.convert import from_trackmate_xml_to_geff

    with tempfile.TemporaryDirectory() as folder:
        from_trackmate_xml_to_geff(path, f"{folder}/out.geff")


def read_traccuracy(path):
    import pandas as pd
    from traccuracy.loaders import load_ctc_data, load_geff_data, load_point_data

    if path.endswith((".csv", ".parquet")):
        table = pd.read_csv(path) if path.endswith(".csv") else pd.read_parquet(path)
        numbers = pd.Index(table["id"])  # it takes positive integers as ids, and -1 for no parent
        table = table.assign(node_id=table.index + 1, parent=numbers.get_indexer(table["parent_id"]) + 1)
        table = table.assign(t=table["frame"]).replace({"parent": {0: -1}})
        return _networkx(load_point_data(df=table).graph)
    return _networkx((load_geff_data(path) if path.endswith(".geff") else load_ctc_data(path)).graph)


def read_biopython(path):
    from Bio import Phylo

    cells = [cell for tree in Phylo.parse(path, "newick") for cell in tree.find_clades()]
    print(json.dumps([[cell.name, [daughter.name for daughter in cell]] for cell in cells]))


def _networkx(graph):
    return ((node, [has.get(key, 0) for key in "txyz"]) for node, has in graph.nodes(data=True)), graph.edges


if __name__ == "__main__":
    del sys.path[0]  # this folder's modules would hide packages of the same names
    found = globals()[f"read_{sys.argv[1]}"](sys.argv[2])
    if "--graph" in sys.argv:
        nodes = dict(found[0])
        index = {node: number for number, node in enumerate(nodes)}
        links = [[index[end] for end in link] for link in found[1]]
        print(json.dumps({"nodes": [list(map(float, place)) for place in nodes.values()], "links": links}))
