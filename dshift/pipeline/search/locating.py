"""Where the source and each domain of the target lie, in the columns that the committee will read."""

from dataclasses import dataclass

import numpy as np

from dshift.adapting import baseline, refitting
from dshift.adapting.baseline import SourceSample
from dshift.adapting.batches import domains_in
from dshift.adapting.classifier import TargetDomains
from dshift.adapting.fitting import SAMPLE_ROWS
from dshift.adapting.geometry import Geometry
from dshift.adapting.refitting import Refitter
from dshift.adapting.spaces import IndexedSpace, PlainVote, Space
from dshift.adapting.strategies import STRATEGIES, TRIED
from dshift.arrays import Array
from dshift.io import records
from dshift.kinds import registry
from dshift.maps import catalogue
from dshift.maps.candidate import Candidate, SourceRows
from dshift.maps.encoders import Encoder, Layout, fit_encoder
from dshift.neighbors.index import index_of
from dshift.pipeline.memory import sample_rows
from dshift.pipeline.search import paper_rules
from dshift.pipeline.search.embedding import unseen_rows
from dshift.pipeline.search.workspace import WHOLE_SOURCE, MapKey, Workspace
from dshift.selection.margins import spread_of
from dshift.selection.split import first_rows
from dshift.stored import stored


@stored("target-part")
@dataclass(frozen=True)
class TargetPart:
    """One domain of the target."""

    key: int
    name: str
    share: float  # of the target's rows
    rows: Array  # places in the target's sample
    labeled: Array  # and among its labelled rows


@stored("located")
@dataclass(frozen=True)
class Located:
    geometry: Geometry
    space: Space
    routes: TargetDomains
    refitter: Refitter | None
    sample: SourceSample
    strategies: tuple[int, ...]

    @staticmethod
    def load(space: Workspace) -> "Located":
        return records.load(space.work / "geometry.npz")


def locate(space: Workspace, place: int, lead: Candidate) -> list[TargetPart]:
    """`lead` is the likely member that reads the most. Returns the target's domains."""
    layout = lead.layout
    source = _first_rows(space, layout, max(1000, min(5000, 2**20 // max(len(layout.code_counts), 1))))
    encoders = _encoders(space, place, lead, source)
    encoded = encoders[0].for_side("source").numbers(source.rows)
    geometry = Geometry(layout.names, encoders, lead.moments_of(encoded, source))
    if space.plain:
        where: Space = PlainVote((_radius(space, encoders[0], layout),))
    else:
        special = registry.space_of(geometry, encoded, source.labels, space.classes)
        where = special or IndexedSpace(gives_scores=not lead.head.votes_with_whole_source)
    parts, routes = _target_parts(space, geometry)
    has_structure = bool(parts) and space.classes <= catalogue.MOST_TREE_CLASSES
    strategies = tuple(
        i for i in TRIED if where.suits(STRATEGIES[i]) and (has_structure or not STRATEGIES[i].structure)
    )
    sample = _source_sample(space, place, lead, encoders[0])
    records.save(
        space.work / "geometry.npz", Located(geometry, where, routes, _refitter(space, lead), sample, strategies)
    )
    return parts


def _source_sample(space: Workspace, place: int, lead: Candidate, encoder: Encoder) -> SourceSample:
    layout, source = lead.layout, space.sample("source")
    assert source.weights is not None
    rows = np.arange(len(source))
    if lead.is_supervised and not lead.head.votes_with_whole_source:
        rows, fitted = unseen_rows(space, place)
        encoder = fitted.encoder
    size = max(500, min(baseline.SAMPLE_ROWS, baseline.SAMPLE_CELLS // lead.shape(len(rows), space.classes, 1).columns))
    rows, weights = first_rows(rows, size, source.labels, source.weights)
    inputs = encoder.for_side("source")(space.rows_for(source.take(rows))(layout.names))
    return SourceSample(inputs.numbers, inputs.codes, layout.code_counts[encoder.coded], source.labels[rows], weights)


def _first_rows(space: Workspace, layout: Layout, size: int) -> SourceRows:
    source = space.sample("source")
    assert source.weights is not None
    return space.source_rows(layout.names, *first_rows(np.arange(len(source)), size, source.labels, source.weights))


def _encoders(space: Workspace, place: int, lead: Candidate, source: SourceRows) -> tuple[Encoder, ...]:
    if space.settings.rule != "auto":
        return (paper_rules.encoder_of(space, place, lead),)
    if lead.head.votes_with_whole_source or source.rows.dtype == object:
        return (space.fitted(MapKey(place, WHOLE_SOURCE, False)).encoder,)
    is_embedding = all(space.schema.by_name[name].kind == "embedding" for name in lead.layout.names)
    scalings = ["centred"] if is_embedding else catalogue.scalings_of(lead.layout)
    return tuple(fit_encoder(scaling, lead.layout, source.rows) for scaling in scalings)


def _radius(space: Workspace, encoder: Encoder, layout: Layout) -> float:
    """Within which a row finds the source, going by how far every fourth source row lies from the others."""
    block = space.sample("source").take(slice(sample_rows(space.full_schema.batch_width)))
    points, gaps = encoder.for_side("source").numbers(space.rows_for(block)(layout.names)), []
    for quarter in range(min(4, len(points)) if len(points) < 2000 else 1):
        scored = np.arange(len(points)) % 4 == quarter
        gaps.append(index_of(points[~scored], block.labels[~scored], space.classes).vote(points[scored], 1).nearest)
    return max(1.5 * float(np.quantile(np.concatenate(gaps), 0.99)), 0.25 * spread_of(points))


def _refitter(space: Workspace, lead: Candidate) -> Refitter | None:
    """No trial validates a refit, so a source that has real domains to validate on gets none."""
    if space.folds().split.kind != "rows":
        return None
    width = len(lead.layout.indicators)
    suits = 0 < width <= refitting.MOST_COLUMNS and space.classes <= catalogue.MOST_TREE_CLASSES
    if not suits or lead.head.votes_with_whole_source or lead.layout.by_class or lead.is_supervised:
        return None
    source = _first_rows(space, lead.layout, min(refitting.SOURCE_ROWS, refitting.SOURCE_CELLS // width))
    return Refitter.of(lead.layout, source.rows, source.labels, source.weights, space.classes)


def _target_parts(space: Workspace, geometry: Geometry) -> tuple[list[TargetPart], TargetDomains]:
    target, labeled, names = space.target(), space.sample("labeled"), space.samples().domain_names
    domains = dict(domains_in(target.domains, len(target)) if len(target) else [])
    most = max(1000, min(SAMPLE_ROWS, 2**21 // max(space.schema.batch_width, space.classes)))
    encoded = [geometry.encoded(space.rows_for(target.take(rows[:most]))) for rows in domains.values()]
    routes = TargetDomains.of(list(domains), encoded, len(geometry.source.mean))
    places = np.zeros(0)
    if len(labeled):
        places = routes.places(geometry, space.rows_for(labeled), labeled.domains if len(domains) > 1 else None)
    parts = [
        TargetPart(key, names.get(key, ""), len(rows) / len(target), rows[:most], np.flatnonzero(places == place))
        for place, (key, rows) in enumerate(domains.items())
    ]
    return parts, routes
