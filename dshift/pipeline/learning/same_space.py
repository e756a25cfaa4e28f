"""Whether an entry of `obsm` is one space in both files, or was fitted to each file on its own."""

import re
from collections.abc import Sequence

import numpy as np

from dshift.arrays import Array
from dshift.errors import InputError, listing
from dshift.io.schema import GENES
from dshift.maps.fits import leading_axes
from dshift.pipeline.learning.workspace import Workspace

FITTED_TO_EACH_FILE = re.compile(r"(?i)pca$|pcs?$|umap|tsne|diffmap|draw_graph|phate|lsi$|spatial")
ROWS, AXES = 3000, 50
EXPLAINED = 0.2  # the least share of an entry's variance that the genes must explain, to speak of it


def other_spaces(space: Workspace, pool: tuple[str, ...], entries: Sequence[str]) -> list[str]:
    """The entries that may not be. Where the genes explain one, they must do so in the same way in both files.
    Otherwise, its name is all there is to go by."""
    blocks = space.samples().blocks
    target = blocks.get("target", blocks.get("labeled"))
    if target is None or not entries:
        return []
    tables = [space.rows_for(block.take(slice(ROWS))) for block in (blocks["source"], target)]
    genes = (GENES,) if GENES in space.schema.by_name else pool
    foreign = []
    for name in entries:
        on_source, on_target = (
            _explained(*(np.nan_to_num(own(names)) for names in (genes, [name]) for own in tables)) if genes else (0, 0)
        )
        if on_target < on_source / 2 if on_source >= EXPLAINED else FITTED_TO_EACH_FILE.search(name):
            foreign.append(name)
    if len(foreign) == len(space.schema.features):
        raise InputError(
            f"The files hold no genes, and {listing(foreign)} is usually fitted to each file on its own. If it is one "
            "space in both, name it with --candidates embedding:NAME."
        )
    return foreign


def _explained(genes: Array, target_genes: Array, entry: Array, target_entry: Array) -> tuple[float, float]:
    """By a linear fit on half of the source: the share of variance in the other half, and in the target."""
    axes, half = leading_axes(genes, min(AXES, max(1, len(genes) // 10))), len(genes) // 2
    design, target_design = (np.column_stack([own @ axes, np.ones(len(own))]) for own in (genes, target_genes))
    fitted = np.linalg.lstsq(design[:half], entry[:half])[0]
    spread = entry.var(axis=0).sum() + 1e-30
    missed = design[half:] @ fitted - entry[half:], target_design @ fitted - target_entry
    on_source, on_target = (1 - float((own**2).sum(axis=1).mean() / spread) for own in missed)
    return on_source, on_target
