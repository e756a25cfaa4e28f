"""A million made-up cells of 20,000 genes, labelled from a reference of 200,000 on two workers of 2 GiB.

Then `predict` beside CellTypist's, as whole processes, on as many cells as that can hold.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.common import command, report, seconds_of, watched

GENES, TYPES, BLOCK = 20_000, 30, 10_000
WORKERS = ("--workers", 2, "--memory-limit", "2GiB")
PEER = [sys.executable, "-m", "benchmarks.accuracy.cell_peers"]


def profiles(rng):
    """Ten families of three types. Each family and each type raises some genes."""
    logs = np.tile(rng.normal(0, 1.8, GENES), (TYPES, 1))
    logs += np.repeat(2 * (rng.random((TYPES // 3, GENES)) < 0.02), 3, axis=0)
    return logs + 1.5 * (rng.random((TYPES, GENES)) < 0.005)


def write_cells(path, cells, logs, batches, rng):
    """About 1,000 counts a cell, in some 750 genes. The rarest type has under 1% of the cells."""
    shares, types, sites = 1 / np.arange(1, TYPES + 1), [], []
    effects = {batch: rng.normal(0, 0.3, GENES) for batch in batches}
    with h5py.File(path, "w") as root:
        for start in range(0, cells, BLOCK):
            batch = batches[start // BLOCK % len(batches)]
            own = rng.choice(TYPES, BLOCK, p=shares / shares.sum())
            rows = np.repeat(np.arange(BLOCK), rng.lognormal(6.8, 0.4, BLOCK).astype(int))
            # A table of each type's genes, in proportion, makes drawing one a lookup.
            edges = np.cumsum(np.exp(logs + effects[batch]), axis=1)
            tables = np.array([np.searchsorted(row / row[-1], (np.arange(2**17) + 0.5) / 2**17) for row in edges], "i4")
            genes = tables[own[rows], rng.integers(2**17, size=len(rows))]
            counts = sparse.csr_matrix((np.ones(len(rows), "f4"), (rows, genes)), (BLOCK, GENES))
            if start:
                anndata.io.sparse_dataset(root["X"]).append(counts)
            else:
                anndata.io.write_elem(root, "/", anndata.AnnData(counts))
                root.pop("raw", None)
            types.append(own)
            sites += [batch] * BLOCK
        obs = {
            "cell_type": pd.Categorical([f"type {i}" for i in np.concatenate(types)]),
            "batch": pd.Categorical(sites),
        }
        anndata.io.write_elem(root, "obs", pd.DataFrame(obs, index=[f"cell{i}" for i in range(cells)]))
        anndata.io.write_elem(root, "var", pd.DataFrame(index=[f"G{i}" for i in range(GENES)]))
    return np.asarray(obs["cell_type"])


def main(folder, peer_cells):
    rng = np.random.default_rng(0)
    logs, run = profiles(rng), folder / "run"
    reference, query, few, small = (folder / f"{name}.h5ad" for name in ("reference", "query", "few", "small"))
    write_cells(reference, 200_000, logs, ["a", "b", "c", "d"], rng)
    truth = write_cells(query, 1_000_000, logs, ["e", "f"], rng)
    given = ("--source", reference, "--target", query, "--label", "cell_type", "--domain", "batch")
    report("select", command("select", *given, "--out", run, *WORKERS))
    report("predict to .h5ad", command("predict", run, query, "--out", folder / "labelled.h5ad", *WORKERS))
    found = anndata.read_h5ad(folder / "labelled.h5ad", backed="r").obs
    print(f"  accuracy {np.mean(found.prediction.to_numpy(str) == truth):.4f}, supported {found.supported.mean():.4f}")

    anndata.read_h5ad(query, backed="r")[:peer_cells].to_memory().write_h5ad(few)
    anndata.read_h5ad(reference, backed="r")[: 2 * BLOCK].to_memory().write_h5ad(small)
    seconds_of([*PEER, "train", small, folder / "model.pkl"])  # its model's size does not depend on the cells
    theirs, _, peak, _ = watched([*PEER, "predict", folder / "model.pkl", few, folder / "theirs.csv"])
    ours = watched(command("predict", run, few, "--out", folder / "ours.csv"))
    print(
        f"{peer_cells:,} cells: dshift {ours[0]:.1f} s and {ours[2]:.1f} GiB, CellTypist {theirs:.1f} s and "
        f"{peak:.1f} GiB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-cells", type=int, default=40_000, help="CellTypist makes them dense, several times")
    parser.add_argument("--keep", type=Path, help="a folder for the files, some 14 GB, in place of a temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.keep or Path(scratch), arguments.peer_cells)
