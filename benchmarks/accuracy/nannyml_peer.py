"""NannyML's CBPE, as the peer of `monitoring.py`. It runs in NannyML's own environment, and imports nothing of dshift.

Its reference is the two periods before the first batch; or, refitted on late labels, the two before each batch.
"""

import os
import sys
import warnings

import pandas as pd

os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"
REFERENCE_PERIODS = 2


def fitted(reference):
    """Return CBPE with its default calibration. It is None if NannyML refuses the reference, for lacking a class."""
    import nannyml

    scores = {int(name.removeprefix("score_")): name for name in reference.filter(like="score_")}
    reference = reference[reference.label.isin(list(scores))]
    if reference.label.nunique() < len(scores):
        return None
    is_binary = len(scores) == 2
    return nannyml.CBPE(
        metrics=["accuracy", "roc_auc", "f1"],
        y_pred_proba=scores[1] if is_binary else scores,
        y_pred="decision",
        y_true="label",
        problem_type="classification_binary" if is_binary else "classification_multiclass",
        chunk_number=1,
    ).fit(reference.reset_index(drop=True))


def estimate(cbpe, batch):
    """Return one batch's estimates, with the confidence band of the accuracy."""
    (_, row), *_ = (
        cbpe.estimate(batch.drop(columns="label").reset_index(drop=True)).filter(period="analysis").to_df().iterrows()
    )
    accuracy = row["accuracy"]
    figures = {"accuracy": accuracy["value"], "auc": row["roc_auc"]["value"], "f1": row["f1"]["value"]}
    return figures | {"low": accuracy["lower_confidence_boundary"], "high": accuracy["upper_confidence_boundary"]}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = pd.read_csv(sys.argv[1])
    first = int(sys.argv[2])
    once = latest = fitted(rows[rows.period < first])
    lines = []
    for period, batch in rows[rows.period >= first].groupby("period"):
        latest = fitted(rows[rows.period.between(period - REFERENCE_PERIODS, period - 1)]) or latest
        for method, cbpe in (("NannyML, fitted once", once), ("NannyML, refitted", latest)):
            lines.append({"method": method, "period": period} | estimate(cbpe, batch))
    pd.DataFrame(lines).to_csv(sys.argv[3], index=False)
