"""The tables of `backtests.py`, replayed with labels for only the review queue of a tenth of each batch.

A backtest cannot do this, since which labels come then depends on each night's predictions.
"""

import argparse
import datetime
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import dshift
from benchmarks.accuracy.backtests import ACCEPT, SOURCE_PERIODS, judge_night, print_means, quieten


def replay(table, policy, folder):
    """Yield each night's figures."""
    table[table.period < SOURCE_PERIODS].to_parquet(folder / "source.parquet", index=False)
    model = dshift.select(folder / "source.parquet", "label", time="period", ignore=["id"], out=folder / "run")
    history = folder / "history"
    for period, batch in table[table.period >= SOURCE_PERIODS].groupby("period"):
        given, out, late = (folder / f"{name}-{period}.parquet" for name in ("batch", "predictions", "late"))
        batch.drop(columns="label").to_parquet(given, index=False)
        options = {"keep": ["id"], "probabilities": True, "accept": ACCEPT, "review": round(len(batch) / 10)}
        date = datetime.date(2030, 1, 1) + datetime.timedelta(period)
        check = model.write_predictions(given, out, history=history, date=date, **options).check
        written = pd.read_parquet(out)
        yield {"policy": policy, "period": period} | judge_night(written, batch.label.astype(str).to_numpy(), check)
        dshift.score(out, batch.loc[written.review.to_numpy(), ["id", "label"]], key="id", history=history, out=late)
        if policy == "updated":
            model = dshift.update(folder / "run", late)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+", metavar="TABLE")
    quieten()
    nights = []
    for file in parser.parse_args().tables:
        table = pd.read_parquet(file).assign(id=lambda table: np.arange(len(table)))
        for policy in ("fixed", "updated"):
            with tempfile.TemporaryDirectory() as scratch:
                nights.append(pd.DataFrame(replay(table, policy, Path(scratch))).assign(table=file.stem))
    print_means(pd.concat(nights))
