"""Insurance claims with the scores of a model that their owner already has, and ways in which they change."""

import numpy as np
import pandas as pd

SCORES = {"fraud": "p_fraud"}


def claims(rows, seed, drift=0.0):
    """The owner's model knows `size` alone. Fraud also follows `age`, and under `drift` follows `size` less."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"size": rng.normal(size=rows), "age": rng.normal(size=rows), "noise": rng.normal(size=rows)})
    frame["region"] = rng.choice(["north", "south", "east"], rows)
    is_fraud = (3 - drift) * frame["size"] + 1.5 * frame.age + rng.logistic(size=rows) > 0.5
    frame["p_fraud"] = 1 / (1 + np.exp(0.4 - 2.3 * frame["size"]))
    return frame.assign(id=seed * 10**7 + np.arange(rows), label=np.where(is_fraud, "fraud", "ok"))


def owners_mistakes(rows, threshold=0.5):
    return (rows.p_fraud > threshold) != (rows.label == "fraud")


def unlabelled(rows):
    return rows.drop(columns="label")
