"""What `select` makes of cells: one feature for all the genes, and the entries of `obsm` that are one space."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dshift.errors import listing
from dshift.io.columns.schema import Feature, Schema
from dshift.io.location import Location
from dshift.io.rows import Block, Rows
from dshift.io.table import Table
from dshift.kinds.cells import genes, obsm
from dshift.kinds.cells.axes import GENES, MOST_AXES
from dshift.kinds.claim import Claim, Tasks
from dshift.maps.specs import Spec
from dshift.options import Options


class CellsClaim(Claim):
    def __init__(self, source: Table, others: Sequence[Table], columns: list[str], options: Options) -> None:
        specs, automatic = [Spec.parse(text) for text in options.candidates], "auto" in options.candidates
        self._annotations = source.annotations
        self._shared = genes.shared_genes(source, others, [name for name in columns if name not in source.annotations])
        self._entries, left_out = obsm.usable_entries(source, others, has_genes=bool(self._shared.columns))
        self._vouched = {source.find(spec.argument) for spec in specs if spec.kind == "embedding"}
        self.notices = self._shared.notices + (left_out if automatic else [])
        # Other candidates read the genes as columns.
        learned = options.rule == "auto" and automatic and not any(spec.reads_every_column for spec in specs)
        self._as_axes = learned and genes.suits_axes(source, others, self._shared)

    def ordinary(self, columns: list[str]) -> list[str]:
        annotations = [name for name in columns if name in self._annotations]
        return annotations if self._as_axes else [*self._shared.columns, *annotations]

    def embeddings(self, names: list[str]) -> list[str]:
        return self._entries

    def marked(self, feature: Feature) -> Feature:
        return replace(feature, by_class=True)  # a query often holds few of the types

    def drafts(self) -> list[Feature]:
        return [Feature(GENES, "embedding", (0.0,) * MOST_AXES, by_class=True)] if self._as_axes else []

    def fit(
        self, tasks: Tasks, tables: Mapping[str, Rows], class_sizes: Sequence[int], work: Location
    ) -> tuple[list[Feature], dict[str, Any]]:
        if not self._as_axes:
            return [], {}
        axes = genes.fit_gene_axes(tasks, tables["source"], self._shared, class_sizes, work / "genes")
        feature = Feature(GENES, "embedding", (0.0,) * axes.axes.shape[1], derived=axes, by_class=True)
        return [feature], {
            "genes": genes.describe_genes({role: rows.table for role, rows in tables.items()}, self._shared, axes)
        }

    def misfits(
        self, schema: Schema, pool: tuple[str, ...], source: Block, target: Block
    ) -> tuple[list[str], list[str]]:
        if not len(target):
            return [], []
        entries = [
            f.name for f in schema.features if f.kind == "embedding" and not f.derived and f.name not in self._vouched
        ]
        foreign = obsm.other_spaces(schema.compacted(), (GENES,) if self._as_axes else pool, entries, source, target)
        notice = f"The obsm entries {listing(foreign)} were left out: they are not plainly one space in both files."
        return foreign, [notice] if foreign else []

    def warnings(self, unsupported_share: float) -> list[str]:
        if not self._as_axes or unsupported_share < 0.02:
            return []
        return [
            f"{unsupported_share:.0%} of the target's cells are unlike every type of the source, and are not "
            "`supported`. The estimated error does not count those that are of a new type."
        ]
