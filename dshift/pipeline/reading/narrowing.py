"""Which columns of a very wide table plainly bear on the label."""

from functools import partial

import numpy as np
from scipy.special import chdtri

from dshift.arrays import Array
from dshift.io.columns.schema import Schema
from dshift.io.location import Location
from dshift.io.rows import Part, Rows
from dshift.pipeline.execution.executor import Executor

TESTED_ROWS = 20_000
FALSE_ALARMS = 1  # among all the columns. More would let the choice flatter the figures of held-out rows


def telling_columns(
    executor: Executor, source: Rows, numbers: Schema, classes: int, keep: Location
) -> dict[str, float]:
    """Those whose means differ between the classes by more than chance allows, each with its χ²."""
    tasks = {str(part.start): partial(_class_sums, source, numbers, classes, part) for part in source.parts}
    sums = np.sum(executor.map("Looking through the columns", tasks, keep), axis=0)
    sums, counts = sums[sums[:, -1] > 0, :-1], sums[sums[:, -1] > 0, -1:]
    statistics = np.sum(sums**2 / counts, axis=0) - sums.sum(axis=0) ** 2 / counts.sum()
    limit = chdtri(max(len(counts) - 1, 1), FALSE_ALARMS / numbers.width)
    return {f.name: float(value) for f, value in zip(numbers.features, statistics, strict=True) if value > limit}


def _class_sums(source: Rows, numbers: Schema, classes: int, part: Part) -> Array:
    """Of each standardised column, and then the count of rows."""
    sums = np.zeros((classes, numbers.width + 1))
    for block in source.scan(numbers, 0, TESTED_ROWS, [part]):
        standard = (block.numbers - numbers.mean) / np.where(numbers.deviation > 0, numbers.deviation, 1)
        sums += np.eye(classes)[block.labels].T @ np.column_stack([standard, np.ones(len(block))])
    return sums
