"""Sampled rows in the forms that a check takes. `select` and `check` both need them."""

from collections.abc import Callable, Mapping

import numpy as np

from dshift.arrays import Array, groups_of
from dshift.io.columns.checked import checked_cells, checked_columns
from dshift.io.columns.schema import Schema
from dshift.io.rows import Block
from dshift.maps.candidate import RowsFor
from dshift.monitoring.reference import Usual

LEAST_ROWS = 30  # that can be judged
MOST_DOMAINS = 100


def large_domains(block: Block) -> list[Array]:
    """The rows of each, largest first."""
    groups = [] if block.domains is None else sorted(groups_of(block.domains), key=len, reverse=True)
    return [rows for rows in groups[:MOST_DOMAINS] if len(rows) >= LEAST_ROWS]


def domain_shares(block: Block, names: Mapping[int, str]) -> dict[str, float]:
    """Nothing, if they are too many to keep track of."""
    keys, counts = np.unique(() if block.domains is None else block.domains, return_counts=True)
    shares = {names[key]: count / len(block) for key, count in zip(keys.tolist(), counts.tolist(), strict=True)}
    return shares if len(shares) <= MOST_DOMAINS else {}


def usual_of(schema: Schema, block: Block, rows_for: Callable[[Block], RowsFor]) -> Usual:
    names, code_counts = checked_columns(schema)
    cells = checked_cells(schema, names, rows_for(block), len(block))
    return Usual.of(cells, [cells[rows] for rows in large_domains(block)], code_counts)


def numbers_under(schema: Schema, wider: Schema, block: Block) -> Array:
    """The block's numbers as `schema` would have read them, where `wider` did."""
    names = [feature.name for feature in schema.features if feature.width]
    return wider.take(block.numbers, {}, names) if names else block.numbers[:, :0]
