"""novoSpaRc or moscot on what `embryodb export` wrote. Runs in the peer's environment.

python scrna_peers.py PEER EXPORTED COUNTS.h5ad OUT.npy
"""

import json
import sys
import time

import anndata
import numpy as np


def novosparc(exported, counts):
    import novosparc
    import pandas as pd

    began = time.process_time()
    locations = novosparc.io.load_target_space(f"{exported}/geometry.txt")
    atlas = pd.read_csv(f"{exported}/atlas.txt", sep="\t")
    tissue = novosparc.cm.Tissue(counts, locations)
    tissue.setup_reconstruction(counts.var_names.get_indexer(atlas.columns), atlas.to_numpy())
    tissue.reconstruct(alpha_linear=0.5, epsilon=5e-3)
    return tissue.sdge.T, time.process_time() - began


def moscot(exported, counts):
    from moscot.problems.space import MappingProblem

    began = time.process_time()
    embryo = anndata.read_h5ad(exported)
    centred = counts.X - counts.X.mean(axis=0)
    counts.obsm["X_pca"] = centred @ np.linalg.svd(centred, full_matrices=False)[2][:30].T
    problem = MappingProblem(counts, embryo).prepare(
        sc_attr="X_pca", joint_attr={"attr": "X"}, xy_callback=None
    )
    imputed = problem.solve(alpha=0.5).impute(var_names=list(counts.var_names))
    return np.asarray(imputed.X), time.process_time() - began


if __name__ == "__main__":
    peer, exported, counts, out = sys.argv[1:]
    values, seconds = {"novosparc": novosparc, "moscot": moscot}[peer](exported, anndata.read_h5ad(counts))
    np.save(out, values)
    print("\n" + json.dumps(seconds))
