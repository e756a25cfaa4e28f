"""The migrations of earlier releases' models, which are converted as they load and give the same probabilities.

- Format 1 (release 0.1) stored objects under their class names, and held only ensembles of plain k-NN classifiers.
- Format 2 (releases 0.2 and 0.3) added learned models, under other names for some fields.
- Formats 2 and 3 (release 0.4) kept validation trials on synthetic shifts, and landmarks in place of an index of the
  source.

Only `legacy_references` and `legacy_samples` also know these formats.
Each migration takes an object's fields under their stored names.
"""

import math
import re
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dshift.adaptation.classifier import Classifier, IndexedSpace, PlainVote, TargetDomains
from dshift.adaptation.ensemble import Ensemble
from dshift.adaptation.source import Geometry, SourceIndex, SourcePerformance
from dshift.adaptation.strategies import NO_ADAPTATION, STRATEGIES, VALIDATED_STRATEGIES
from dshift.adaptation.trials import DomainValidation, Trial
from dshift.arrays import Array, log_softmax, normalise_rows
from dshift.candidates.candidate import FittedMap
from dshift.candidates.encoders import MapEncoder
from dshift.candidates.user import UserCall
from dshift.data.features.feature import Feature
from dshift.data.features.labels import Classes
from dshift.data.features.schema import Schema
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.store.legacy_references import reference_of_moments
from dshift.data.store.legacy_samples import with_recovered_sample
from dshift.data.store.models import FittedModel
from dshift.data.store.runs import RunFolder
from dshift.learners.neighbors.approximate import Approximation, Audit, Graph, InvertedFile
from dshift.learners.neighbors.index import Index, Points, Votes, exact_index
from dshift.learners.transforms import FeatureMap, Linear, Nonlinearity, Scale
from dshift.learners.vote import SourceVote, Voters
from dshift.methods.moment_matching import SourceMoments
from dshift.methods.prior_correction import log_likelihood_ratios
from dshift.stored import UPGRADES, from_stored_fields, stored

Fields = dict[str, Any]
TEMPERATURES = (1.0, 1 / 0.7, 1 / 1.4, 0.5)  # format 2 stored an index into these
# The ensemble's disagreement on the source was not stored. No target's disagreement exceeds this value.
UNKNOWN_DISAGREEMENT = 1.0
LANDMARK_RADIUS_FACTOR = 1.5


class Landmarks(NamedTuple):
    """A few source rows that stood in for an index of the source.

    The radius is `LANDMARK_RADIUS_FACTOR` times the distance at which the source's own rows lay from them.
    """

    points: Array
    radius: float
    gives_scores: bool = True


@dataclass(frozen=True)
class Member:
    """One k-NN classifier in the ensemble of a format 1 model."""

    name: str
    map: FeatureMap
    dimensions: int
    k: int
    weight: float
    radius: float
    label_share: float
    labeled: Array  # the labelled target rows in this space
    labeled_labels: Array


@dataclass(frozen=True)
class SavedModel:
    """A format 1 model."""

    schema: Schema
    classes: Classes
    label: str
    members: list[Member]
    rows: list[list[str]]  # for each member, the files of its source rows
    engines: list[str | None]


@stored("labelled-source-vote")
@dataclass
class LabelledSourceVote(SourceVote):
    """A k-NN classifier over the source, mixed with one over the labelled target rows by the weight `label_share`."""

    label_share: float
    labeled: Array
    labels: Array

    @cached_property
    def _labeled_index(self) -> Index:
        return exact_index(self.labeled, self.labels, len(self.prior))

    def vote(self, coordinates: Array) -> Votes:
        """Return the mixture of the two votes. That of the labelled rows is averaged over three values of k."""
        votes = super().vote(coordinates)
        k = int(np.ceil(np.sqrt(len(self.labels))))
        votes_by_k = self._labeled_index.vote_for_each_k(coordinates, [math.ceil(k / 5), math.ceil(k / 2), k])
        by_labels = np.mean([vote.shares for vote in votes_by_k], axis=0)
        return votes._replace(counts=(1 - self.label_share) * votes.shares + self.label_share * by_labels)


@stored("committee", platt_scaling="thin_classes")
@dataclass(frozen=True)
class ProductEnsemble(Ensemble):
    """The ensemble of a model from before format 4, which is a weighted product of experts.

    The product is calibrated by averaging it with a k-NN vote among held-out rows, in the space of probabilities.
    """

    voters: Voters | None

    def combine(self, answers: Sequence[Array]) -> Array:
        """Return the calibrated product of the members' probabilities."""
        ratios = (
            w * log_likelihood_ratios(answer, self.log_prior) for w, answer in zip(self.weights, answers, strict=True)
        )
        proba = np.exp(log_softmax(sum(ratios, self.log_prior)))
        if self.voters is None:
            return proba
        votes, distance = self._vote(proba)
        # Distant neighbours, as around a rare class, say little about a row, so their vote counts for less.
        closeness = np.exp(-np.square(np.square(distance.astype(np.float64) / 0.7)))
        weight = (1 - 1 / self.voters.classes) / 2 * closeness
        return (1 - weight[:, None]) * proba + weight[:, None] * votes

    def _vote(self, proba: Array) -> tuple[Array, Array]:
        """Return the class shares among each row's k nearest voters, and the distance to the farthest of them."""
        assert self.voters
        if self.voters.classes > 2 or self.voters.approximation:
            votes = self.voters.vote(proba)
            return votes.shares, votes.farthest
        # Two probabilities lie on a line, where the k nearest are a window of the sorted voters.
        positions, shares = self._sorted_voters
        query = proba[:, 1].astype(np.float32)
        starts = np.searchsorted(self._window_boundaries, query)
        distance = np.maximum(query - positions[starts], positions[starts + self.voters.k - 1] - query)
        return shares[starts], np.sqrt(2) * distance

    @cached_property
    def _window_boundaries(self) -> Array:
        """The probabilities at which the window of the k nearest voters moves on by one."""
        assert self.voters
        positions = self._sorted_voters[0]
        return positions[: -self.voters.k] / 2 + positions[self.voters.k :] / 2

    @cached_property
    def _sorted_voters(self) -> tuple[Array, Array]:
        """The voters' sorted positions on the line, and the vote of the window that starts at each."""
        assert self.voters
        points = self.voters.points.take(np.argsort(self.voters.points.coordinates[:, 1], kind="stable"))
        assert points.weights is not None
        ballots = np.eye(2)[points.labels] * points.weights[:, None]
        sums = np.cumsum(np.vstack([np.zeros(2), ballots]), axis=0)
        window_sums = sums[self.voters.k :] - sums[: -self.voters.k]
        return points.coordinates[:, 1].copy(), normalise_rows(window_sums + 1e-300)


def _fitted_map(old: SavedModel, index: int) -> FittedMap:
    """Convert one member of a format 1 model."""
    member = old.members[index]
    classes = len(old.classes)
    head = SourceVote(tuple(old.rows[index]), old.engines[index], member.k, np.full(classes, 1 / classes))
    if member.label_share and len(member.labeled):
        head = LabelledSourceVote(
            **vars(head), label_share=member.label_share, labeled=member.labeled, labels=member.labeled_labels
        )
    encoder = MapEncoder(old.schema.layout(member.map.inputs).fill, member.map)
    width = member.dimensions
    unknown = SourceMoments(np.zeros(width), np.ones(width), np.zeros(width, bool))
    return FittedMap(member.name, member.map.inputs, encoder, unknown, head, np.zeros(classes))


def converted(old: SavedModel) -> FittedModel:
    """Convert a format 1 model. It has no validation, so its error is estimated by its average confidence alone."""
    maps = tuple(_fitted_map(old, index) for index in range(len(old.members)))
    classes = len(old.classes)
    weights = np.array([member.weight for member in old.members])
    best = maps[0]
    classifier = Classifier(
        ensemble=ProductEnsemble(maps, weights, np.full(classes, -np.log(classes)), None),
        aligned_ensemble=None,
        geometry=Geometry(best.inputs, (best.encoder,), best.source_moments),
        space=PlainVote(tuple(member.radius for member in old.members)),
        validation=DomainValidation((), False),
        source_performance=SourcePerformance(0.0, 0.0, UNKNOWN_DISAGREEMENT, 1.0),
        strategies=(NO_ADAPTATION,),
        domains=TargetDomains.from_samples([], [], len(best.source_moments.mean)),
    )
    return FittedModel(
        old.schema.compacted(), old.classes, old.label, None, classifier, reference_of_moments(old.schema)
    )


def _renamed(tag: str, fields: Fields, **names: str) -> Any:
    """Build the class that has this tag, after renaming the fields in `names` to their later stored names."""
    return from_stored_fields(tag, {names.get(name, name): value for name, value in fields.items()})


def _adapter(fields: Fields) -> Any:
    """Migrate an adapter that stored its temperature as an index."""
    if "power" in fields:
        fields["temperature"] = TEMPERATURES[fields.pop("power")]
    return _renamed("side", fields)


def _adaptation(fields: Fields) -> Any:
    """Migrate an adaptation from before rare classes were treated apart."""
    return _renamed("adaptation", {"spares_rare": False} | fields, way="number", sample_shares="sample_proba")


def _geometry(fields: Fields) -> tuple[Geometry, Any]:
    """Split a format 2 geometry into the geometry and the model's space, which it also held."""
    landmarks = Landmarks(fields.pop("landmarks"), fields.pop("radius"))
    of_cells = fields.pop("classes", None)
    return _shift_geometry(fields), of_cells or landmarks


def _shift_geometry(fields: Fields) -> Geometry:
    """Migrate a geometry, dropping the fields that are no longer used."""
    return Geometry(fields["inputs"], fields["encoders"], fields["source"])


def _trial(fields: Fields) -> Trial | None:
    """Migrate a trial on a held-out domain, or return None for one on a synthetic shift.

    Its Brier scores and confidences were stored for several temperatures, of which the first was 1.
    """
    if fields["kind"] != "whole":
        return None
    figures = fields["errors"], fields["briers"][:, 0], fields["doubts"][:, 0]
    kept = np.where(np.isin(np.arange(len(STRATEGIES)), VALIDATED_STRATEGIES), figures, np.nan)
    return Trial(fields["domain"], fields["rows"], float(fields["signature"][0]), *kept)


def _validation(fields: Fields) -> DomainValidation:
    """Migrate a validation, dropping its trials on synthetic shifts."""
    return DomainValidation(tuple(filter(None, fields["trials"])), fields["has_domains"])


def _adapting_classifier(fields: Fields) -> Classifier:
    """Migrate a format 2 classifier, by way of format 3."""
    geometry, space = fields.pop("geometry")
    adapters = fields.pop("sides")
    return _classifier(fields | {"geometry": geometry, "space": space, "adapters": adapters})


def _classifier(fields: Fields) -> Classifier:
    """Migrate a format 3 classifier. Its source performance comes from its trials, and its index from its landmarks."""
    validation: DomainValidation = fields["validation"]
    geometry: Geometry = fields["geometry"]
    space = fields["space"]
    brier = validation.weights @ validation.field_by_trial("briers")[:, NO_ADAPTATION]
    expected_error = validation.weights @ validation.field_by_trial("expected_errors")[:, NO_ADAPTATION]
    prior = np.exp(fields["committee"].log_prior)
    skill = 1 - brier / ((1 - prior @ prior) / 2 + 1e-9)
    fields["baseline"] = SourcePerformance(float(skill), float(expected_error), UNKNOWN_DISAGREEMENT, 1.0)
    fields["strategies"] = tuple(np.flatnonzero(~np.isnan(validation.trials[0].errors)).tolist())
    if isinstance(space, Landmarks):
        points = (space.points if space.points.shape[1] else np.zeros((1, 1))).astype(np.float32)
        where = geometry.inputs, geometry.encoders[0], geometry.source
        fields["index"] = SourceIndex(*where, None, points, None, space.radius / LANDMARK_RADIUS_FACTOR, space.radius)
        fields["space"] = IndexedSpace(space.gives_scores)
        fields["adapters"] = tuple(replace(own, index_alignment=own.geometry_alignment) for own in fields["adapters"])
    return from_stored_fields("shift-classifier", fields)


def _date_part(fields: Fields) -> Any:
    """Migrate a date feature that stored the source's own `strftime` formats."""
    calendars = []
    for form in fields.pop("forms"):
        order = "".join(re.findall("%([dmy])", form.replace("%Y", "%y")))
        calendars.append(
            from_stored_fields("calendar", {"order": order if order in ("dmy", "mdy") else "", "form": form})
        )
    return from_stored_fields("dates-part", fields | {"calendars": tuple(calendars), "by_the_wall": True})


def _voting_model(fields: Fields) -> FittedModel:
    """Migrate a format 1 model from its fields."""
    return converted(SavedModel(**fields))


def _of_format_1(tag: str) -> Callable[[Fields], Any]:
    """Return the migration for a class name of format 1, given the tag that later formats have for it."""
    return UPGRADES.get(tag, partial(_renamed, tag))


UPGRADES |= {
    "voting-model": _voting_model,
    "learned-model": with_recovered_sample,
    "date-part": _date_part,
    "member": lambda fields: Member(**fields),
    "adapting-classifier": _adapting_classifier,
    "classifier": _classifier,
    "landmarks": lambda fields: Landmarks(**fields),
    "shift-geometry": _shift_geometry,
    "trial": _trial,
    "validation": _validation,
    "geometry": _geometry,
    "side": _adapter,
    "adaptation": _adaptation,
    "feature": partial(_renamed, "feature", genes="derived"),
    "nearest-rows": partial(_renamed, "nearest-rows", shares="prior"),
    "user-scores": partial(_renamed, "user-scores", seen="known"),
    "class-space": partial(_renamed, "class-space", shown="axes"),
    "linear-correction": partial(_renamed, "linear-correction", power="sharpness"),
    "cluster-correction": partial(_renamed, "cluster-correction", sample_shares="sample_proba"),
}
UPGRADES |= {
    name: _of_format_1(name.lower())
    for name in (
        "Schema",
        "Feature",
        "Classes",
        "Member",
        "Scale",
        "Linear",
        "Bend",
        "Call",
        "Points",
        "Approximation",
        "Graph",
    )
}
UPGRADES |= {
    name: _of_format_1(tag)
    for name, tag in {
        "SavedModel": "voting-model",
        "FeatureMap": "feature-map",
        "Cells": "inverted-file",
        "Pool": "ask-pool",
    }.items()
}


def model_state(state: Fields) -> Fields:
    """Return a pickled `Model`'s state as plain values.

    Earlier releases pickled its locations as objects, and release 0.1 pickled all of its classes.
    """
    if "run" in state:
        return state
    content = state.get("stored") or records.to_bytes({"model": converted(state["_saved"]), "files": state["_files"]})
    cache = state.get("_cache")
    plain = {"run": state["_run"].location.url, "cache": cache and cache.url, "result": state["result"]}
    return plain | {"realigned": state.get("_realigned", False), "stored": content}


# A pickle names each class by the module that it lived in.
FORMER_MODULES: dict[str, list[type]] = {
    "io.classes": [Classes],
    "io.location": [Location],
    "io.model_file": [SavedModel],
    "io.run_folder": [RunFolder],
    "io.schema": [Feature, Schema],
    "io.storage.run_folder": [RunFolder],
    "maps.feature_map": [Nonlinearity, FeatureMap, Linear, Scale],
    "maps.user": [UserCall],
    "neighbors.audit": [Approximation, Audit],
    "neighbors.cells": [InvertedFile],
    "neighbors.graph": [Graph],
    "neighbors.index": [Points],
    "selection.classifier": [Member],
}
FORMER_NAMES: dict[type, str] = {InvertedFile: "Cells", Nonlinearity: "Bend", UserCall: "Call"}
for _name, _classes in FORMER_MODULES.items():
    sys.modules[f"dshift.{_name}"] = _module = types.ModuleType(f"dshift.{_name}")
    vars(_module).update({FORMER_NAMES.get(kind, kind.__name__): kind for kind in _classes})
