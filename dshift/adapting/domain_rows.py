"""Rows of one domain of the target, on their way through a model's committees and that domain's adapter."""

import numpy as np

from dshift.adapting.adapter import Adapter
from dshift.adapting.committee import Committee
from dshift.adapting.corrections import Uncorrected
from dshift.adapting.geometry import Geometry
from dshift.adapting.source_index import SourceIndex
from dshift.adapting.strategies import TargetRows
from dshift.arrays import Array
from dshift.caching import cached_property
from dshift.learners.examples import Inputs
from dshift.maps.candidate import RowsFor
from dshift.selection.calibration import tempered


class DomainRows(TargetRows):
    def __init__(
        self,
        rows_for: RowsFor,
        adapter: Adapter,
        committee: Committee,
        aligned: Committee,
        geometry: Geometry,
        index: SourceIndex | None,
    ) -> None:
        self.rows_for, self.adapter, self.geometry, self.index = rows_for, adapter, geometry, index
        self.committee, self.aligned_committee = committee, aligned

    @cached_property
    def answers(self) -> list[Array]:
        if self.index and self.index.metric:  # it is φ̂'s
            return self.committee.answers_beside(self.indexed, self.rows_for)
        return self.committee.answers(self.rows_for)

    @cached_property
    def aligned_answers(self) -> list[Array]:
        return self.aligned_committee.answers(self.rows_for, self.adapter.alignments)

    @cached_property
    def alone(self) -> Array:
        return self.committee.pooled(self.answers)

    @cached_property
    def aligned(self) -> Array:
        return self.aligned_committee.pooled(self.aligned_answers)

    @cached_property
    def refitted(self) -> Array:
        assert self.adapter.refit
        return self.adapter.refit.proba(self.rows_for)

    @cached_property
    def places(self) -> Array:
        assert self.adapter.axes is not None
        return self.adapter.axes(self.geometry.layers(self.rows_for)).astype(np.float32).astype(np.float64)

    @cached_property
    def neighbors(self) -> Array:
        return self.adapter.neighborhoods.of(self.places)

    @cached_property
    def inputs(self) -> Inputs:
        """In the geometry's columns."""
        return self.geometry.encoders[0](self.rows_for(self.geometry.inputs))

    @property
    def encoded(self) -> Array:
        return self.inputs.numbers

    @cached_property
    def indexed(self) -> Inputs:
        """In the index's columns."""
        assert self.index
        return self.index.encoder(self.rows_for(self.index.inputs))

    @property
    def points(self) -> Array:
        """In φ̂'s embedding, as far as the adapter moves them towards the source."""
        assert self.index
        return self.index.embedded(self.indexed, self.adapter.index_alignment)

    def moved(self, adapter: Adapter) -> Array:
        """In the geometry's columns, as far as the adapter moves them towards the source."""
        return self.encoded if adapter.geometry_alignment is None else adapter.geometry_alignment(self.encoded)

    def adapted(self, adapter: Adapter) -> Array:
        """Probabilities before any correction by labels. The adapter must share its alignments, axes and refit with
        the rows' own, so that several choices can be compared on one set of rows."""
        parts = [weight * part(self) for weight, part in zip(adapter.weights, adapter.adaptations, strict=True)]
        proba = tempered(sum(parts[1:], parts[0]), adapter.temperature)
        return proba + adapter.refit_share * (self.refitted - proba) if adapter.refit_share else proba

    def uncorrected(self, adapter: Adapter) -> Uncorrected:
        return Uncorrected(self.adapted(adapter), self.alone, self.places, lambda: self.neighbors, lambda: self.inputs)

    def corrected(self, adapter: Adapter) -> Array:
        proba = adapter.corrections(self.uncorrected(adapter)) if adapter.corrections else self.adapted(adapter)
        return tempered(proba, adapter.calibration)
