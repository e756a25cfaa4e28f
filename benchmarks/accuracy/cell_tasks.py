"""Many transfers of cell types beside logistic regression on logged counts.

In each .h5ad file of DATA that has several batches, every batch is the query in turn, with all the genes and with a
random third of them. Then every common type is left out of the reference in turn.
"""

import argparse
import itertools
import tempfile
import warnings
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import dshift

COMMON = 20  # cells of a type in the query


def tasks(folder):
    rng = np.random.default_rng(0)
    for file in sorted(folder.glob("*.h5ad")):
        cells = anndata.read_h5ad(file)
        batches = sorted(cells.obs.batch.unique()) if cells.obs.batch.nunique() > 1 else []
        for batch in batches:
            third = rng.random(cells.n_vars) < 1 / 3
            for kind, genes in (("mixed", slice(None)), ("mixed, a third of the genes", third)):
                yield kind, batch, cells[cells.obs.batch != batch, genes], cells[cells.obs.batch == batch, genes]
        for new, batch in zip(sorted(cells.obs.cell_type.unique()), itertools.cycle(batches)):
            is_query, is_new = cells.obs.batch == batch, cells.obs.cell_type == new
            if (is_query & is_new).sum() >= COMMON:
                yield "a new type", f"{batch}: {new}", cells[~is_query & ~is_new], cells[is_query]


def with_logistic(reference, query):
    source, target = (np.log1p(1e4 * normalize(cells.X.toarray().clip(0), "l1")) for cells in (reference, query))
    return LogisticRegression(max_iter=500).fit(source, reference.obs.cell_type).predict(target)


def scores(kind, reference, query):
    truth = query.obs.pop("cell_type").to_numpy(str)
    known = np.isin(truth, reference.obs.cell_type)
    with tempfile.TemporaryDirectory() as run:
        said = dshift.select(reference, "cell_type", target=query, domain="batch", out=run).predict_frame(query)
    line = {"dshift": np.mean((said.prediction == truth)[known]), "known flagged": 1 - said.supported[known].mean()}
    if kind == "a new type":
        return line | {"new flagged": 1 - said.supported[~known].mean()}
    return line | {"logistic": np.mean((with_logistic(reference, query) == truth)[known])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    warnings.simplefilter("ignore")
    lines = {
        (kind, name): scores(kind, reference.copy(), query.copy())
        for kind, name, reference, query in tasks(parser.parse_args().data)
    }
    table = 100 * pd.DataFrame(lines).T
    means = table.groupby(level=0).mean().assign(tasks=table.groupby(level=0).size())
    print(table.round(1).to_string(), means.round(1).to_string(), sep="\n\n")
