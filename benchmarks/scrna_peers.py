"""novoSpaRc, moscot or Tangram on what `embryodb export` wrote. Runs in the peer's environment.

python scrna_peers.py PEER JOBS.json

Each job is the exported specimen, the counts, the file to save the plan in (imaged by sequenced cells) and the
settings. `log` is the one setting that all share: whether the counts are log-transformed first.
"""

import json
import sys
import time

import anndata
import numpy as np


def novosparc(exported, counts, alpha, epsilon):
    import novosparc
    import pandas as pd

    locations = novosparc.io.load_target_space(f"{exported}/geometry.txt")
    atlas = pd.read_csv(f"{exported}/atlas.txt", sep="\t")
    tissue = novosparc.cm.Tissue(counts, locations)
    tissue.setup_reconstruction(counts.var_names.get_indexer(atlas.columns), atlas.to_numpy())
    tissue.reconstruct(alpha_linear=alpha, epsilon=epsilon)
    return tissue.gw.T


def moscot(exported, counts, alpha, epsilon, tau=1.0):
    from moscot.problems.space import MappingProblem

    centred = counts.X - counts.X.mean(axis=0)
    counts.obsm["X_pca"] = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -30:]
    problem = MappingProblem(counts, anndata.read_h5ad(exported))
    problem = problem.prepare(sc_attr="X_pca" if alpha else None, joint_attr={"attr": "X"}, xy_callback=None)
    (solution,) = problem.solve(alpha=alpha, epsilon=epsilon, tau_b=tau).solutions.values()
    return np.asarray(solution.transport_matrix)


def tangram(exported, counts, epochs, density):
    import tangram

    embryo, counts = anndata.read_h5ad(exported), counts.copy()
    tangram.pp_adatas(counts, embryo, genes=list(embryo.var_names), gene_to_lowercase=False)
    found = tangram.map_cells_to_space(
        counts,
        embryo,
        density_prior="uniform",
        lambda_d=density,
        num_epochs=epochs,
        random_state=1,
        verbose=False,
    )
    return found.X.T


if __name__ == "__main__":
    peer, seconds = {"novosparc": novosparc, "moscot": moscot, "tangram": tangram}[sys.argv[1]], []
    __import__(sys.argv[1])
    with open(sys.argv[2]) as file:
        jobs = json.load(file)
    for exported, path, out, settings in jobs:
        began, counts = time.process_time(), anndata.read_h5ad(path)
        if settings.pop("log"):
            counts.X = np.log1p(counts.X)
        np.save(out, peer(exported, counts, **settings))
        seconds.append(time.process_time() - began)
    print("\n" + json.dumps(seconds))
