"""Many small natural shifts: `tasks.csv` (family, target, sources, named) beside `<family>.parquet`.

Every third table, by name, is set aside: it may judge a design, and must never guide one.
"""

import numpy as np
import pandas as pd

from benchmarks.accuracy.domain_tables import Split

SOURCE_ROWS, TARGET_ROWS = 3000, 2000


def listed(data, set_aside):
    tasks = pd.read_csv(data / "tasks.csv", dtype={"target": str}, keep_default_na=False)
    aside = tasks.family.isin(sorted(tasks.family.unique())[2::3])
    return list(tasks.loc[aside == set_aside, ["family", "target", "sources", "named"]].itertuples(False, None))


def split(data, task):
    """The rows are shuffled already. The domains are None unless the task names them."""
    family, name, sources, named = task
    table = pd.read_parquet(data / f"{family}.parquet")
    labels, domains = pd.factorize(table.pop("label"), sort=True)[0], table.pop("domain").to_numpy(str)
    for column in table.select_dtypes(exclude="number"):
        table[column] = table[column].to_numpy(object, na_value=np.nan)
    source = np.flatnonzero(domains < name if sources == "earlier" else domains != name)[:SOURCE_ROWS]
    shown, test = np.array_split(np.flatnonzero(domains == name)[:TARGET_ROWS], 2)
    given = domains[source] if named and len(set(domains[source])) > 1 else None
    return Split(
        table.iloc[source], labels[source], given, table.iloc[shown], labels[shown], table.iloc[test], labels[test]
    )
