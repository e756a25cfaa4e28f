"""The distributed job that users would write instead: LightGBM's own Dask mode, on one-threaded local workers.

`fit SOURCE MODEL` and `predict MODEL INPUT OUT` take Parquet, with the label in `label`. It has no memory limit.
"""

import argparse
import pickle
from pathlib import Path

import dask.dataframe as dd
from distributed import Client, LocalCluster
from lightgbm import DaskLGBMClassifier


def fit(source, model):
    table = dd.read_parquet(source)
    # Dask would cut a plain choice of columns into other partitions than the labels, which LightGBM refuses.
    X = table.map_partitions(lambda part: part.drop(columns=["label", "site"], errors="ignore"))
    fitted = DaskLGBMClassifier(reg_lambda=1, verbose=-1).fit(X, table.map_partitions(lambda part: part["label"]))
    Path(model).write_bytes(pickle.dumps((fitted, list(X.columns))))


def predict(model, table, out):
    fitted, columns = pickle.loads(Path(model).read_bytes())
    fitted.predict(dd.read_parquet(table, columns=columns)).to_dask_dataframe(["prediction"]).to_parquet(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["fit", "predict"])
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    settings = {"threads_per_worker": 1, "memory_limit": None, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=args.workers, **settings) as cluster, Client(cluster):
        (fit if args.step == "fit" else predict)(*args.paths)
