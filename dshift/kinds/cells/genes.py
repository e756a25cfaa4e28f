"""Which genes a run reads, and the pass that fits the genes' axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dshift.arrays import Array, uniform
from dshift.errors import InputError, listing
from dshift.io import records
from dshift.io.columns import gene_names
from dshift.io.columns.classes import UNLABELED
from dshift.io.location import Location
from dshift.io.rows import Part, Rows
from dshift.io.table import SHADOWED, Table
from dshift.kinds.cells import counts, expression
from dshift.kinds.cells.axes import GeneAxes
from dshift.kinds.claim import Tasks

LEAST_SHARED = 0.1  # of the genes of whichever table has fewer
# A narrower table may be a panel of proteins, whose levels mean more than their proportions.
LEAST_COUNTED_GENES, LEAST_GENES = 10, 200
SAMPLE_CELLS, SAMPLE_VALUES = 20_000, 2**24  # that the axes are fitted on, at most
RARE_TYPE_CELLS = 100


@dataclass(frozen=True)
class SharedGenes:
    columns: list[str]  # the source's, that every table has
    notices: list[str]

    @property
    def names(self) -> list[str]:
        return [column.removesuffix(SHADOWED) for column in self.columns]


def shared_genes(source: Table, others: Sequence[Table], columns: Sequence[str]) -> SharedGenes:
    names, kept, notices = [column.removesuffix(SHADOWED) for column in columns], np.ones(len(columns), bool), []
    for table in others if columns else ():
        matches = gene_names.matched(names, table)
        present = np.array([match is not None for match in matches])
        fewer = min(len(names), len(gene_names.genes_of(table)))
        if (shared := int(present.sum())) < max(LEAST_SHARED * fewer, 1):
            entries = [name for name in source.embeddings if table.find(name)]
            mend = f" If {listing(entries)} is one space in both, name it with --candidates embedding:NAME."
            raise InputError(gene_names.few_shared(names, source.name, table, shared) + mend * bool(entries))
        kept &= present
        notices += gene_names.case_notices(names, matches, table)
    if absent := int((~kept).sum()):
        notices.append(f"{absent:,} of the source's genes are not in the target, and were left out.")
    return SharedGenes([columns[i] for i in np.flatnonzero(kept).tolist()], notices)


def suits_axes(source: Table, others: Sequence[Table], shared: SharedGenes) -> bool:
    """Whether these are measures of expression, which `GeneAxes` is for."""
    if len(shared.columns) < LEAST_COUNTED_GENES:
        return False
    if len(shared.columns) < LEAST_GENES and not expression.has_whole_counts(source):
        return False
    kind = expression.values_of(source)
    for table in others:
        expression.refuse_unlike_values(kind, source.name, table)
    return True


def fit_gene_axes(tasks: Tasks, source: Rows, shared: SharedGenes, sizes: Sequence[int], work: Location) -> GeneAxes:
    """On a random sample of the labelled cells, which has enough of each rare type. `sizes` are of the classes."""
    density = len(expression.first_cells(source.table)) / min(source.table.rows, expression.SEEN_ROWS)
    room = min(SAMPLE_CELLS, SAMPLE_VALUES / max(density, 1))
    rare = min(RARE_TYPE_CELLS, room / len(sizes) / 4)
    chances = np.maximum(0.75 * room / source.count, rare / np.maximum(sizes, 1))
    files = {part: work / "cells" / f"{part.start}.npz" for part in source.parts}
    sampling = {
        str(part.start): partial(_sample, source, shared.columns, chances, part, file) for part, file in files.items()
    }
    tasks.map("Sampling cells", sampling, work / "sampled")
    return tasks.one("Finding variable genes", partial(_fit, source, shared, list(files.values())), work / "axes")


def _sample(source: Rows, columns: list[str], chances: Array, part: Part, file: Location) -> None:
    from scipy import sparse

    table, pieces, codes = source.table, [], []
    labelled = table.batches(*part.span, expression.GENE_ROWS, [], [source.label or ""])
    for batch, rows in zip(
        labelled, expression.gene_batches(table, part.span, expression.GENE_ROWS, columns), strict=True
    ):
        labels, draws = source.labels_of(batch), uniform(batch.start + np.arange(len(batch)), source.seed, 10)
        kept = np.flatnonzero((labels != UNLABELED) & (draws < chances[labels]))
        pieces.append(rows[kept].astype(np.float32))
        codes.append(labels[kept])
    sample = sparse.vstack(pieces, "csr")
    sample.sum_duplicates()
    sample.eliminate_zeros()
    records.save(file, ((sample.data, sample.indices, sample.indptr), np.concatenate(codes)))


def _fit(source: Rows, shared: SharedGenes, files: Sequence[Location]) -> GeneAxes:
    from scipy import sparse

    stored = [records.load(file) for file in files]
    sample = sparse.vstack([sparse.csr_array(rows, (len(codes), len(shared.columns))) for rows, codes in stored], "csr")
    labels, kind, names = (
        np.concatenate([codes for _, codes in stored]),
        expression.values_of(source.table),
        shared.names,
    )
    stored.clear()
    chosen = counts.variable_genes(sample, labels, kind)
    if not len(chosen):
        raise InputError(f"No gene varies between the cells of {source.table.name}. Check X, or name a --layer.")
    return GeneAxes.fit(sample[:, chosen], labels, [names[i] for i in chosen], kind, source.seed)


def describe_genes(tables: dict[str, Table], shared: SharedGenes, axes: GeneAxes) -> dict[str, Any]:
    """For `result.json`."""
    steps = ["normalised by library size", "logged"] if axes.kind == counts.COUNTS else []
    return {
        "tables": {
            role: {
                "layer": table.layer or "X",
                "values": expression.values_of(table),
                "genes": len(gene_names.genes_of(table)),
            }
            for role, table in tables.items()
        },
        "shared": len(shared.columns),
        "variable": len(axes.genes),
        "axes": axes.axes.shape[1],
        "steps": [*steps, f"{len(axes.genes):,} variable genes", f"{axes.axes.shape[1]} axes"],
    }
