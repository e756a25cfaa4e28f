"""A job that is left alone: each period is checked and labelled, and its labels come one period later.

dshift with `update` is scored beside dshift that is never updated, and LightGBM retrained on every label so far.
DATA holds hotels.parquet, nba_shots.parquet and noaa_rain.parquet.
"""

import argparse
import calendar
import shutil
import tempfile
import warnings
from pathlib import Path

import pandas as pd

import dshift
from benchmarks.accuracy.domain_tables import brier, lightgbm

SOURCE_PERIODS = {"hotels": 12, "nba_shots": 2, "noaa_rain": 2}
BROKEN_AS_PUBLISHED = {("nba_shots", 2021)}  # its coordinates are a tenth of their size. Nobody learns from it
MOST_ROWS = 30_000  # of a period


def periods_of(data, family):
    """Each period's rows, and the options that tell dshift what they are."""
    table = pd.read_parquet(data / f"{family}.parquet").sample(frac=1, random_state=0)
    domain, options = table.pop("domain"), {"time": "period"}
    table["period"] = domain.str.extract(r"(\d+)")[0].astype(int)
    if family == "hotels":
        months = {name[:3]: number for number, name in enumerate(calendar.month_name)}
        table["period"] = 12 * table.period + table.arrival_date_month.str[:3].str.title().map(months)
        table["hotel"], options["domain"] = domain.str[:-4], "hotel"
    return [rows[:MOST_ROWS].reset_index(drop=True) for _, rows in table.groupby("period")], options


def replay(data, family, folder):
    periods, options = periods_of(data, family)
    known = periods[: SOURCE_PERIODS[family]]
    pd.concat(known).to_parquet(folder / "source.parquet", index=False)
    dshift.select(folder / "source.parquet", "label", out=folder / "run", **options)
    first = model = dshift.load(shutil.copytree(folder / "run", folder / "first"))
    for batch in periods[len(known) :]:
        period, rows = batch.period[0], batch.drop(columns="label")
        check, sound = model.check(rows), (family, period) not in BROKEN_AS_PUBLISHED
        line = {"family": family, "period": period, "sound": sound, "status": check["status"]}
        line["status, never updated"] = first.check(rows)["status"]
        if sound:
            labelled = pd.concat(known).drop(columns="period")
            answers = {
                "updated": (model.predict_proba(rows), model.classes),
                "never updated": (first.predict_proba(rows), first.classes),
                "LightGBM": lightgbm(labelled.drop(columns="label"), labelled.label, rows.drop(columns="period")),
            }
            line |= {name: round(brier(*answer, batch.label), 2) for name, answer in answers.items()}
            known.append(batch)
            model = dshift.update(folder / "run", batch) if batch is not periods[-1] else model
        print(*line.values(), *(column["what"] for column in check["columns"][:2]), flush=True)
        yield line


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--family", action="append", choices=list(SOURCE_PERIODS))
    args, lines = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for family in args.family or SOURCE_PERIODS:
        with tempfile.TemporaryDirectory() as scratch:
            lines += replay(args.data, family, Path(scratch))
    table = pd.DataFrame(lines).query("sound")
    scores = table.groupby("family")[["updated", "never updated", "LightGBM"]].mean()
    print(table[["status", "status, never updated"]].apply(pd.Series.value_counts), scores.round(2), sep="\n")
