"""Write a sample of the current formats into a new folder. Samples that are committed are never rewritten."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import dshift


def table(rows, seed, shift):
    rng = np.random.default_rng(seed)
    label = rng.integers(3, size=rows)
    X = (rng.normal(size=(rows, 3)) + 2.5 * np.eye(3)[label] + shift).round(2)
    frame = pd.DataFrame(X, columns=list("abc")).assign(site=rng.choice(["north", "south"], rows))
    return frame.assign(label=np.array(["x", "y", "z"])[label])


def main(folder):
    folder.mkdir()
    source, target = table(90, 0, 0), table(40, 1, 0.5)
    target.loc[0, "a"] = None
    dshift.ingest(target, folder / "target.zarr", label="label", embeddings={"pair": target[["b", "c"]].to_numpy()})
    runs = {
        "committee": {"target_labeled": target[:15], "committee": 4, "reweight": True},
        "graph": {"candidates": "linear:2", "engine": "pynndescent"},
        "cells": {"candidates": "subsets:4", "engine": "faiss", "k": 1, "target": source},
        "domains": {"domain": "site"},
        "user": {"candidates": "python:numpy:tanh"},
    }
    for name, settings in runs.items():
        model = dshift.select(source, "label", out=folder / name, **{"target": target} | settings)
        model.predict_frame(target).to_csv(folder / f"{name}.csv", index=False)
        (folder / name / "report.html").unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
