"""Cell-type transfer beside CellTypist and Harmony with k-NN, from raw counts, all with default settings.

DATA holds .h5ad files with `cell_type` and `batch`, and a tasks.csv that picks a reference and a query from them.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

import dshift
from benchmarks.accuracy.cell_peers import with_celltypist, with_celltypist_voting, with_harmony
from benchmarks.common import timed


def with_dshift(reference, query):
    with tempfile.TemporaryDirectory() as run:
        return dshift.select(reference, "cell_type", target=query, domain="batch", out=run).predict(query)


METHODS = {
    "dshift": with_dshift,
    "CellTypist": with_celltypist,
    "CellTypist, voting": with_celltypist_voting,
    "Harmony, k-NN": with_harmony,
}


def tasks(folder):
    for task in pd.read_csv(folder / "tasks.csv", keep_default_na=False).itertuples():
        sides = []
        for file, condition in ((task.reference, task.reference_cells), (task.query, task.query_cells)):
            data = anndata.read_h5ad(folder / f"{file}.h5ad")
            sides.append(data[data.obs.eval(condition).to_numpy()] if condition else data)
        genes = sides[0].var_names.intersection(sides[1].var_names)
        yield task.kind, task.name, *(side[:, genes].copy() for side in sides)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    warnings.simplefilter("ignore")
    rows = []
    for kind, name, reference, query in tasks(parser.parse_args().data):
        truth = query.obs.pop("cell_type").to_numpy(str)
        known = np.isin(truth, reference.obs.cell_type.to_numpy(str))
        for method, label in METHODS.items():
            if len(rows) < len(METHODS):  # imports and compiling are not timed
                label(reference, query)
            seconds, said = timed(label, reference, query)
            said, right = np.asarray(said, str)[known], truth[known]
            f1 = f1_score(right, said, labels=np.unique(right), average="macro")
            rows.append((kind, name, method, 100 * np.mean(said == right), 100 * f1, seconds))
    table = pd.DataFrame(rows, columns=["kind", "task", "method", "accuracy", "macro_f1", "seconds"])
    print(table.pivot_table("accuracy", ["kind", "task"], "method", sort=False).round(1).to_string(), end="\n\n")
    print(table.drop(columns="task").groupby(["kind", "method"], sort=False).mean().round(1).to_string())
