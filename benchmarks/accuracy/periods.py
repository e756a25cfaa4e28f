"""The backtest of `backtests.py`, on three tables whose periods are long and large.

DATA holds hotels.parquet, nba_shots.parquet and noaa_rain.parquet.
"""

import argparse
import calendar
from pathlib import Path

import pandas as pd

from benchmarks.accuracy.backtests import print_means, quieten, replay

SOURCE_PERIODS = {"hotels": 12, "nba_shots": 2, "noaa_rain": 2}
BROKEN_AS_PUBLISHED = {"nba_shots": 2021}  # its coordinates are a tenth of their size, so it is left out
MOST_ROWS = 30_000  # of a period


def periods_of(data, family):
    """Return a table with a column of periods, and any other options that tell dshift what its rows are."""
    table = pd.read_parquet(data / f"{family}.parquet").sample(frac=1, random_state=0)
    domain = table.pop("domain")
    options = {}
    table["period"] = domain.str.extract(r"(\d+)")[0].astype(int)
    if family == "hotels":
        months = {name[:3]: number for number, name in enumerate(calendar.month_name)}
        table["period"] = 12 * table.period + table.arrival_date_month.str[:3].str.title().map(months)
        table["hotel"] = domain.str[:-4]
        options["domain"] = "hotel"
    return table[table.period != BROKEN_AS_PUBLISHED.get(family)].groupby("period").head(MOST_ROWS), options


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--family", action="append", choices=list(SOURCE_PERIODS))
    args = parser.parse_args()
    quieten()
    nights = []
    for family in args.family or SOURCE_PERIODS:
        table, options = periods_of(args.data, family)
        nights.append(replay(table, SOURCE_PERIODS[family], **options).assign(table=family))
    print_means(pd.concat(nights))
