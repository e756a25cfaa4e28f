"""What a biologist would run instead of dshift. Each takes raw counts, and returns a label for each query cell.

python cell_peers.py train REFERENCE.h5ad MODEL.pkl
python cell_peers.py predict MODEL.pkl QUERY.h5ad OUT.csv
"""

import logging
import sys

import anndata
import numpy as np
import scanpy as sc


def logged(data):
    data = data.copy()
    sc.pp.normalize_total(data, target_sum=1e4)
    sc.pp.log1p(data)
    return data


def train_celltypist(reference, **options):
    import celltypist

    logging.getLogger("celltypist.logger").setLevel(logging.ERROR)
    return celltypist.train(logged(reference), "cell_type", n_jobs=-1, **options)


def annotate(model, query, majority_voting=False):
    import celltypist

    labels = celltypist.annotate(logged(query), model, majority_voting=majority_voting).predicted_labels
    return labels["majority_voting" if majority_voting else "predicted_labels"].to_numpy(str)


def with_celltypist(reference, query):
    return annotate(train_celltypist(reference), query)


def with_celltypist_voting(reference, query):
    return annotate(train_celltypist(reference), query, majority_voting=True)


def with_harmony(reference, query):
    """The usual recipe: scaled variable genes, 50 joint axes, Harmony over the batches, and 15 neighbours."""
    import harmonypy
    from sklearn.neighbors import KNeighborsClassifier

    both = logged(anndata.concat({"reference": reference, "query": query}, label="file", index_unique="-"))
    both.obs["sample"] = both.obs.file.astype(str) + both.obs.batch.astype(str)
    sc.pp.highly_variable_genes(both, n_top_genes=2000, subset=True)
    sc.pp.scale(both, max_value=10)
    sc.pp.pca(both, n_comps=50)
    places = np.asarray(harmonypy.run_harmony(both.obsm["X_pca"], both.obs, "sample", verbose=False).Z_corr)
    places = places if len(places) == len(both) else places.T
    voters = KNeighborsClassifier(15).fit(places[: len(reference)], reference.obs.cell_type.to_numpy(str))
    return voters.predict(places[len(reference) :])


if __name__ == "__main__":
    if sys.argv[1] == "train":  # its options for a large atlas
        train_celltypist(anndata.read_h5ad(sys.argv[2]), use_SGD=True, max_iter=5).write(sys.argv[3])
    else:
        np.savetxt(sys.argv[4], annotate(sys.argv[2], anndata.read_h5ad(sys.argv[3])), "%s")
