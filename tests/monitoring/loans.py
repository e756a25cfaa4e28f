"""A table whose columns depend on each other, as real ones do, and the faults that can befall it."""

import numpy as np
import pandas as pd
from scipy.special import expit

PLANS = np.array(["basic", "plus", "gold", "team", "trial"])


def loans(rows, seed=0, growth=1.0):
    """`growth` multiplies every sum of money, and leaves the labels to follow the standing behind them."""
    rng = np.random.default_rng(seed)
    standing = rng.normal(size=rows)
    plan = np.digitize(standing + rng.normal(size=rows), [-0.55, 0.35, 1.2, 2.0])
    own = rng.normal(size=rows)
    table = pd.DataFrame(
        {
            "income": growth * (50 + 8 * standing + 5 * own).round(2),
            "limit": growth * np.exp(3 + 0.4 * standing + 0.2 * rng.normal(size=rows)).round(2),
            "rent": growth * (12 + 2 * standing + rng.normal(size=rows)).round(2),
            "plan": PLANS[plan],
            "age": rng.integers(18, 80, rows),
        }
    )
    chance = expit(2 * standing + 2 * own + 3 * np.isin(plan, [0, 3]) - 1.5)
    return table.assign(id=seed * 10**6 + np.arange(rows), label=rng.random(rows) < chance)


def in_a_quarter(cells, faulty):
    return cells.mask(cells.index % 4 == 0, faulty)


# Each fault's column, what becomes of that column, and what a repair should do about it.
FAULTS = {
    "blank": ("income", lambda cells: cells * np.nan, "avoided"),
    "stuck": ("income", lambda cells: cells * 0, "avoided"),
    "bad join": ("income", lambda cells: np.roll(cells, 7), "avoided"),
    "cents": ("income", lambda cells: 100 * cells, "undone"),
    "thousands": ("income", lambda cells: cells / 1000, "undone"),
    "fahrenheit": ("income", lambda cells: 1.8 * cells + 32, "undone"),
    "offset": ("income", lambda cells: cells + 40, "undone"),
    "negated": ("income", lambda cells: -cells, "undone"),
    "reversed": ("income", lambda cells: 100 - cells, "undone"),
    "recoded": ("plan", lambda cells: "x" + cells, "avoided"),
    "stuck category": ("plan", lambda cells: "basic", "avoided"),
    "renumbered": ("plan", lambda cells: cells.map(dict(zip(PLANS, np.roll(PLANS, 1), strict=True))), "undone"),
    "some blank": ("income", lambda cells: in_a_quarter(cells, np.nan), "avoided"),
    "some defaults": ("income", lambda cells: in_a_quarter(cells, -999), "avoided"),
    "some cents": ("income", lambda cells: in_a_quarter(cells, 100 * cells), "avoided"),
}


def with_fault(rows, fault):
    name, change, _ = FAULTS[fault]
    return rows.assign(**{name: change(rows[name])})


def brier(proba, rows):
    return np.mean((np.asarray(proba)[:, 1] - rows.label) ** 2)
