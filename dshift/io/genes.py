"""A table's genes: matching them by name, telling what their values are, and reading them as sparse rows."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.errors import InputError, listing
from dshift.io.cells import loosely
from dshift.io.table import SHADOWED, Table, batch_rows
from dshift.maps.counts import SCALED, GeneAxes, kind_of

GENE_ROWS = 2048  # that are held in all their genes at once
SEEN_ROWS = 256  # that tell counts from logs
LEAST_SHARE = 0.25  # of a model's genes, that a query must have
ENSEMBL = re.compile(r"ENS([A-Z]*)G\d+(\.\d+)?")


def genes_of(table: Table) -> dict[str, str]:
    """Each gene's name, with that of its column."""
    return {
        name.removesuffix(SHADOWED): name
        for name in table.types
        if name not in table.annotations and table.holds_numbers(name)
    }


def matched(genes: Sequence[str], table: Table) -> list[str | None]:
    """The table's column for each gene: by its exact name, or else by one that differs only in case."""
    own = genes_of(table)
    if own.keys() >= set(genes):
        return [own[gene] for gene in genes]
    spare = own.keys() - set(genes)
    counts = Counter(map(loosely, spare))
    loose = {loosely(gene): own[gene] for gene in spare if counts[loosely(gene)] == 1}
    return [own.get(gene) or loose.pop(loosely(gene), None) for gene in genes]


def likely_cause(ours: Sequence[str], theirs: Sequence[str]) -> str:
    """Of two lists of genes sharing few names."""
    ids = [[found for found in map(ENSEMBL.fullmatch, genes[:500]) if found] for genes in (ours, theirs)]
    are_ids = [len(own) > len(genes[:500]) / 2 for own, genes in zip(ids, (ours, theirs), strict=True)]
    if are_ids[0] != are_ids[1]:
        return "One names its genes by Ensembl ids and the other by symbols. Set both files' var_names to one kind."
    if all(are_ids) and ids[0][0][1] != ids[1][0][1]:
        return "They are of different species. Map one file's genes to their orthologues."
    if all(are_ids) and (ids[0][0][2] or ids[1][0][2]):
        return "The ids carry versions, as in .12 at the end. Remove those from var_names."
    if all(gene.isdecimal() for gene in theirs[:500]) or all(gene.isdecimal() for gene in ours[:500]):
        return "One file's var_names are only numbers. Set them to the genes' names."
    return (
        "They may be of different species, or name their genes in different ways, such as ids and symbols. Give both "
        "the same kind of var_names."
    )


def refuse_few_shared(ours: Sequence[str], owner: str, table: Table, shared: int, least: float) -> None:
    if shared < max(least, 1):
        theirs = list(genes_of(table))
        amount = f"only {shared:,} genes, of {len(ours):,} and {len(theirs):,}" if shared else "no gene"
        raise InputError(
            f"{owner} and {table.name} share {amount}: one has {listing(ours, 3)}, and the other "
            f"{listing(theirs, 3)}. {likely_cause(ours, theirs)}"
        )


def case_notices(genes: Sequence[str], columns: Sequence[str | None], table: Table) -> list[str]:
    pairs = [(gene, own) for gene, own in zip(genes, columns, strict=True) if own]
    recased = [(gene, own) for gene, own in pairs if own.removesuffix(SHADOWED) != gene]
    if len(recased) <= len(pairs) / 2:
        return []
    return [
        f"Most genes of {table.name} match only if letter case is ignored, as {recased[0][1]!r} does "
        f"{recased[0][0]!r}. "
        "If it is another species, names are a rough guide to orthologues."
    ]


def gene_batches(table: Table, span: tuple[int, int], size: int, columns: Sequence[str]) -> Iterator[Any]:
    """CSR matrices of `size` rows, which is a power of two, but for the last."""
    from scipy import sparse

    batches = table.sparse_batches(span, size, columns, [])
    if batches is not None:
        return (batch.numbers for batch in batches)
    step = min(size, batch_rows(len(columns)))
    dense = (sparse.csr_array(batch.numbers.astype(np.float32)) for batch in table.batches(*span, step, columns, []))
    return _joined(dense, size // step)


def _joined(pieces: Iterator[Any], count: int) -> Iterator[Any]:
    from scipy import sparse

    while some := list(itertools.islice(pieces, count)):
        yield sparse.vstack(some, "csr")


def values_of(table: Table) -> str:
    """Whether its genes hold counts, logs or scaled values. It is judged once, and travels with the table."""
    if table.gene_values is None:
        kinds = {values_of(part): part.name for part in getattr(table, "parts", ())}
        if len(kinds) > 1:
            held = ", and ".join(f"{name} holds {kind} values" for kind, name in kinds.items())
            raise InputError(f"{held}. Give the files of one table the same kind, with --layer if need be.")
        table.gene_values = next(iter(kinds)) if kinds else kind_of(first_cells(table))
    return table.gene_values


def first_cells(table: Table) -> Any:
    """The values in the first rows that are not zero."""
    columns = list(genes_of(table).values())
    return next(gene_batches(table, (0, min(table.rows, SEEN_ROWS)), SEEN_ROWS, columns)).data


def refuse_unlike_values(kind: str, owner: str, table: Table) -> None:
    """Counts can be logged to meet logs, but scaling cannot be undone."""
    if (kind == SCALED) != (values_of(table) == SCALED):
        scaled, other = (owner, table.name) if kind == SCALED else (table.name, owner)
        raise InputError(
            f"{scaled} holds scaled values, some below zero, and {other} does not. Give counts or logs in both. If "
            "those are kept in `raw` or a layer, name it with --layer."
        )


def projected(axes: GeneAxes, table: Table, span: tuple[int, int], size: int) -> Iterator[Array]:
    """Each cell's vector, in batches of `size`."""
    columns, kind = matched(axes.genes, table), values_of(table)
    present = np.flatnonzero([column is not None for column in columns])
    step = min(size, GENE_ROWS)
    pieces = (axes(rows, kind, present) for rows in gene_batches(table, span, step, list(filter(None, columns))))
    while some := list(itertools.islice(pieces, size // step)):
        yield np.concatenate(some)
