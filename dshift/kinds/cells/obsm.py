"""Whether an entry of `obsm` is one space in both files, or was fitted to each file on its own."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from dshift.arrays import Array
from dshift.errors import InputError, listing
from dshift.io.columns.schema import Schema
from dshift.io.rows import Block
from dshift.io.table import Table
from dshift.maps.linear import leading_axes

FITTED_TO_EACH_FILE = re.compile(r"(?i)pca$|pcs?$|umap|tsne|diffmap|draw_graph|phate|lsi$|spatial")
ROWS, AXES = 3000, 50
EXPLAINED = 0.2  # the least share of an entry's variance that the genes must explain, to speak of it


def usable_entries(source: Table, others: Sequence[Table], has_genes: bool) -> tuple[list[str], list[str]]:
    """The entries of `obsm` that every table has at one width, and notices."""
    if has_genes and not others:
        reason = "with no target, nothing shows that a query will hold the same space"
        usable = []
    else:
        reason = "the target lacks them, or has them at another width"
        usable = [
            name
            for name, width in source.embeddings.items()
            if all(table.embeddings.get(table.find(name) or name) == width for table in others)
        ]
    left = [name for name in source.embeddings if name not in usable]
    return usable, [f"The obsm entries {listing(left)} were left out: {reason}."] if left else []


def other_spaces(
    schema: Schema, genes: tuple[str, ...], entries: Sequence[str], source: Block, target: Block
) -> list[str]:
    """The entries that may not be one space. Where the genes explain one, they must do so in the same way in both
    files. Otherwise, its name is all there is to go by."""
    tables = [partial(schema.take, block.numbers[:ROWS], {}) for block in (source, target)]
    foreign = []
    for name in entries:
        on_source, on_target = (
            _explained(*(np.nan_to_num(rows_for(names)) for names in (genes, [name]) for rows_for in tables))
            if genes
            else (0, 0)
        )
        if on_target < on_source / 2 if on_source >= EXPLAINED else FITTED_TO_EACH_FILE.search(name):
            foreign.append(name)
    if len(foreign) == len(schema.features):
        raise InputError(
            f"The files hold no genes, and {listing(foreign)} is usually fitted to each file on its own. If it is one "
            "space in both, name it with --candidates embedding:NAME."
        )
    return foreign


def _explained(genes: Array, target_genes: Array, entry: Array, target_entry: Array) -> tuple[float, float]:
    """By a linear fit on half of the source: the share of variance in the other half, and in the target."""
    axes, half = leading_axes(genes, min(AXES, max(1, len(genes) // 10))), len(genes) // 2
    design, target_design = (np.column_stack([rows @ axes, np.ones(len(rows))]) for rows in (genes, target_genes))
    fitted = np.linalg.lstsq(design[:half], entry[:half])[0]
    spread = entry.var(axis=0).sum() + 1e-30
    missed = design[half:] @ fitted - entry[half:], target_design @ fitted - target_entry
    on_source, on_target = (1 - float((rows**2).sum(axis=1).mean() / spread) for rows in missed)
    return on_source, on_target
