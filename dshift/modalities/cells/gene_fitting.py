"""The steps of `select` that lead to `GeneAxes`: matching the tables' genes, sampling cells, and fitting on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dshift.arrays import Array, hashed_uniform
from dshift.data.features import gene_names
from dshift.data.features.labels import UNLABELED
from dshift.data.features.modality import TaskRunner
from dshift.data.features.rows import Partition, ShuffledTable
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.tables.table import SHADOWED_GENE_SUFFIX, Table
from dshift.errors import InputError, quoted_list
from dshift.modalities.cells import expression
from dshift.modalities.cells.expression import CELLS_AT_ONCE, COUNTS, INSPECTED_CELLS
from dshift.modalities.cells.genes import GeneAxes, highly_variable_genes
from dshift.results.modalities import GenePreparation, GeneTable
from dshift.runtime.tasks import own_side_file

MIN_SHARED_FRACTION = 0.1  # of the genes of whichever table has fewer
# A narrower table than these may be a panel of proteins, whose levels mean more than their proportions.
MIN_GENES = 200
MIN_GENES_OF_COUNTS = 10  # if its values are whole counts
# The sample that the axes are fitted on.
MAX_SAMPLE_CELLS = 20_000
MAX_SAMPLE_VALUES = 2**24  # that are not zero
RARE_CLASS_CELLS = 100  # that it aims to have of each class, however rare
SAMPLING_STREAM = 10  # the number of its random stream


@dataclass(frozen=True)
class SharedGenes:
    """The source's genes that every other table has too."""

    columns: list[str]  # their columns in the source
    notices: list[str]  # of what was left out, or was matched in another case of letters

    @property
    def names(self) -> list[str]:
        """The genes' own names, without the ending that a column gets when an annotation has its name."""
        return [column.removesuffix(SHADOWED_GENE_SUFFIX) for column in self.columns]


def find_shared_genes(source: Table, others: Sequence[Table], columns: Sequence[str]) -> SharedGenes:
    """Return those of the source's columns of genes that every other table has.

    Raises:
        InputError: If some table shares too few genes with the source.
    """
    if not columns:
        return SharedGenes([], [])
    names = [column.removesuffix(SHADOWED_GENE_SUFFIX) for column in columns]
    is_shared = np.ones(len(columns), bool)
    notices = []
    for table in others:
        matches = gene_names.match_genes(names, table)
        is_present = np.array([match is not None for match in matches])
        _refuse_few_shared(source, table, names, int(is_present.sum()))
        is_shared &= is_present
        notices += gene_names.case_notices(names, matches, table)
    absent_count = int((~is_shared).sum())
    if absent_count:
        notices.append(f"{absent_count:,} of the source's genes are not in the target, and were left out.")
    return SharedGenes([columns[index] for index in np.flatnonzero(is_shared).tolist()], notices)


def _refuse_few_shared(source: Table, table: Table, source_genes: list[str], shared_count: int) -> None:
    """Raise an `InputError` if the table shares too few genes with the source, naming any embedding that both have."""
    smaller_count = min(len(source_genes), len(gene_names.gene_columns(table)))
    if shared_count >= max(MIN_SHARED_FRACTION * smaller_count, 1):
        return
    message = gene_names.few_shared_message(source_genes, source.name, table, shared_count)
    entries = [name for name in source.embeddings if table.find(name)]
    if entries:
        message += f" If {quoted_list(entries)} is one space in both, name it with --candidates embedding:NAME."
    raise InputError(message)


def holds_expression(source: Table, others: Sequence[Table], shared: SharedGenes) -> bool:
    """Return whether the shared columns are measures of gene expression, which `GeneAxes` is for.

    Raises:
        InputError: If they are, and another table's values are of a kind that cannot meet the source's.
    """
    if len(shared.columns) < MIN_GENES_OF_COUNTS:
        return False
    if len(shared.columns) < MIN_GENES and not expression.has_whole_counts(source):
        return False
    kind = expression.table_kind(source)
    for table in others:
        expression.refuse_incompatible_kinds(kind, source.name, table)
    return True


def fit_gene_axes(
    tasks: TaskRunner, source: ShuffledTable, shared: SharedGenes, class_sizes: Sequence[int], work: Location
) -> GeneAxes:
    """Sample the labelled cells on the workers, then select genes and fit the axes on that sample in one task."""
    probabilities = _inclusion_probabilities(source, class_sizes)
    calls = {
        str(part.start): partial(_sample_part, source, shared.columns, probabilities, part)
        for part in source.partitions
    }
    folder = work / "sampled"
    files = [folder / name for name in tasks.map("Sampling cells", calls, folder)]
    return tasks.run_one("Finding variable genes", partial(_fit_on_sample, source, shared, files), work / "axes")


def _inclusion_probabilities(source: ShuffledTable, class_sizes: Sequence[int]) -> Array:
    """Return for each class the chance that one of its cells is sampled, which may exceed one.

    Three quarters of the sample are spread evenly over the cells. Up to a quarter goes to oversampling rare classes.
    """
    values_per_cell = len(expression.first_cells(source.table).data) / min(source.table.rows, INSPECTED_CELLS)
    sample_size = min(MAX_SAMPLE_CELLS, MAX_SAMPLE_VALUES / max(values_per_cell, 1))
    cells_per_rare_class = min(RARE_CLASS_CELLS, sample_size / len(class_sizes) / 4)
    return np.maximum(0.75 * sample_size / source.usable_rows, cells_per_rare_class / np.maximum(class_sizes, 1))


def _sample_part(source: ShuffledTable, columns: list[str], probabilities: Array, part: Partition) -> str:
    """Draw a Poisson sample of one part's labelled cells, save its matrix and labels, and name the file."""
    from scipy import sparse

    label_batches = source.table.batches(*part.span, CELLS_AT_ONCE, [], [source.label_column or ""])
    matrices = expression.expression_batches(source.table, part.span, CELLS_AT_ONCE, columns)
    sampled_matrices = []
    sampled_labels = []
    for batch, matrix in zip(label_batches, matrices, strict=True):
        labels = source.read_labels(batch)
        draws = hashed_uniform(batch.start + np.arange(len(batch)), source.seed, SAMPLING_STREAM)
        sampled = np.flatnonzero((labels != UNLABELED) & (draws < probabilities[labels]))
        sampled_matrices.append(matrix[sampled].astype(np.float32))
        sampled_labels.append(labels[sampled])
    sample = sparse.vstack(sampled_matrices, "csr")
    sample.sum_duplicates()
    sample.eliminate_zeros()
    file = own_side_file(".npz")
    records.save(file, ((sample.data, sample.indices, sample.indptr), np.concatenate(sampled_labels)))
    return file.name


def _load_sample(files: Sequence[Location], gene_count: int) -> tuple[Any, Array]:
    """Return the matrix and the labels of the cells that were sampled from all the parts."""
    from scipy import sparse

    matrices = []
    labels = []
    for file in files:
        csr_arrays, part_labels = records.load(file)
        matrices.append(sparse.csr_array(csr_arrays, (len(part_labels), gene_count)))
        labels.append(part_labels)
    return sparse.vstack(matrices, "csr"), np.concatenate(labels)


def _fit_on_sample(source: ShuffledTable, shared: SharedGenes, files: Sequence[Location]) -> GeneAxes:
    """Select the highly variable genes of the sample in these files, and fit the axes in them."""
    sample, labels = _load_sample(files, len(shared.columns))
    kind = expression.table_kind(source.table)
    selected = highly_variable_genes(sample, labels, kind)
    if not len(selected):
        raise InputError(f"No gene varies between the cells of {source.table.name}. Check X, or name a --layer.")
    names = shared.names
    return GeneAxes.fit(sample[:, selected], labels, [names[index] for index in selected], kind, source.seed)


def describe_genes(tables: dict[str, Table], shared: SharedGenes, axes: GeneAxes) -> GenePreparation:
    """Return the value of `genes` in `result.json`: what each table holds, and what was done to it."""
    steps = ["normalised by library size", "logged"] if axes.kind == COUNTS else []
    return GenePreparation(
        tables={role: _describe_table(table) for role, table in tables.items()},
        shared=len(shared.columns),
        variable=len(axes.genes),
        axes=axes.axes.shape[1],
        steps=[*steps, f"{len(axes.genes):,} variable genes", f"{axes.axes.shape[1]} axes"],
    )


def _describe_table(table: Table) -> GeneTable:
    """Return which layer of a table was read, and what it holds."""
    genes = len(gene_names.gene_columns(table))
    return GeneTable(layer=table.layer or "X", values_=expression.table_kind(table), genes=genes)
