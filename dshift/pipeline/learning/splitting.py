"""The split stage: the folds, the stand-ins of each fold, and the target's domains."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dshift.adapting import stand_ins
from dshift.adapting.classifier import TargetDomains
from dshift.adapting.fitting import SAMPLE_ROWS
from dshift.adapting.geometry import Geometry
from dshift.adapting.tonight import domains_in
from dshift.arrays import Array, groups_of
from dshift.errors import listing
from dshift.io import records
from dshift.io.schema import GENES
from dshift.maps import catalogue
from dshift.maps.encoders import Encoder, fit_encoder
from dshift.pipeline.learning.looking import searched_rows
from dshift.pipeline.learning.same_space import other_spaces
from dshift.pipeline.learning.workspace import Dealt, Samples, StandIn, StandIns, Workspace
from dshift.pipeline.rows import Block
from dshift.selection.domains import follows_the_time, names_the_domain, period_names, period_of, period_starts
from dshift.selection.split import Split, first_rows, originals_of
from dshift.stored import stored

WHOLE_ROWS, MADE_UP_ROWS = 4000, 300  # of a fold, and of one stand-in
STAND_IN_CELLS = 2**20  # of a fold's whole stand-ins, in columns or in classes
MOST_NAMED = 20  # held-out domains of a fold. The rest form one stand-in
LEAST_DOMAIN_ROWS = 30


@stored("target-part")
@dataclass(frozen=True)
class TargetPart:
    """One domain of the target."""

    key: int
    name: str
    share: float  # of the target's rows
    role: str  # of the sample that `rows` are positions in
    rows: Array
    labeled: Array


@stored("splitting")
@dataclass(frozen=True)
class Splitting:
    kind: str
    folds: list[int]  # that have rows to score
    domains: int
    giveaways: list[str]  # columns that stand in for the domain, or are another space in the target
    targets: list[TargetPart]
    notices: list[str]


def split(space: Workspace, pool: tuple[str, ...], entries: Sequence[str]) -> Splitting:
    """`entries` are those of `obsm` that nobody asked for by name."""
    samples = space.samples()
    source, notices = samples.blocks["source"], []
    starts = np.zeros(0) if source.times is None else period_starts(source.times)
    domains = domain_codes(source, starts)
    giveaways = _giveaways(space, source, domains, pool)
    if giveaways:
        notices.append(f"Set aside as standing in for the domain or the time: {listing(giveaways)}.")
    pool = tuple(name for name in pool if name not in giveaways)
    if foreign := other_spaces(space, pool, entries):
        notices.append(
            f"The obsm entries {listing(foreign)} were left out: they are not plainly one space in both files."
        )
        giveaways = [*giveaways, *foreign]
    inputs = pool or tuple(f.name for f in space.schema.features if f.name not in giveaways and f.kind != "text")[:1]
    inputs = (GENES,) if GENES in space.schema.by_name else inputs
    inputs = inputs or (space.schema.features[0].name,)

    originals = originals_of(space.rows_for(source)(inputs))
    folds = Split.by_row(source.labels, originals)
    if domains.any():
        held_out = Split.by_domain(domains, originals)
        if source.times is not None and len(starts) > 1:
            held_out = Split.by_period(period_of(source.times, starts), originals)
        if held_out.can_validate(source.labels):
            folds = held_out
        else:
            domains = np.zeros_like(domains)
            notices.append(
                "The source's domains are too small, or share too few classes, to be held out. They were taken as one."
            )
    records.save(space.split_file, Dealt(folds, domains, starts))

    names = _domain_names(samples, starts)
    scored = [fold for fold in range(folds.count) if _save_stand_ins(space, source, folds, fold, domains, names)]
    geometry = _geometry(space, source, inputs, domains)
    targets, routes = _target_parts(space, samples, geometry)
    records.save(space.geometry_file, (geometry, routes))
    return Splitting(folds.kind, scored, int(domains.max()) + 1, giveaways, targets, notices)


def domain_codes(block: Block, starts: Array) -> Array:
    """From zero. With both a domain and a time, each domain's every period is one."""
    codes = (
        np.zeros(len(block), np.int64) if block.domains is None else np.unique(block.domains, return_inverse=True)[1]
    )
    if block.times is not None:
        codes = np.unique(codes * (len(starts) + 1) + period_of(block.times, starts) + 1, return_inverse=True)[1]
    return codes


def _domain_names(samples: Samples, starts: Array) -> Array:
    """For each row of the source's sample."""
    source = samples.blocks["source"]
    codes = domain_codes(source, starts)
    firsts = source.take(np.unique(codes, return_index=True)[1])
    parts = [] if firsts.domains is None else [[samples.domain_names[key] for key in firsts.domains.tolist()]]
    if firsts.times is not None:
        periods = period_names(starts, samples.times_are_dates)
        parts.append([periods[period] for period in period_of(firsts.times, starts)])
    return np.array([", ".join(own) for own in zip(*parts, strict=True)] or [""], object)[codes]


def _giveaways(space: Workspace, source: Block, domains: Array, pool: tuple[str, ...]) -> list[str]:
    if not domains.any():
        return []
    seen, found = source.take(slice(20_000)), []
    sites = domain_codes(replace(seen, times=None), np.zeros(0))
    for name in pool:
        column, is_category = space.rows_for(seen)([name])[:, 0], space.schema.by_name[name].kind == "code"
        by_time = seen.times is not None and not is_category and follows_the_time(column, seen.times)
        if by_time or any(names_the_domain(column, is_category, own) for own in (sites, domains[: len(seen)])):
            found.append(name)
    return found if len(found) < len(pool) else []


def _save_stand_ins(space: Workspace, source: Block, folds: Split, fold: int, domains: Array, names: Array) -> bool:
    assert source.weights is not None
    held, fitted = folds.scored(fold), folds.fitted(fold)
    unsearched = np.setdiff1d(held, searched_rows(len(source)), assume_unique=True)
    held = unsearched if len(unsearched) else held
    if folds.kind != "rows":  # no map could know a class that only the held-out domains have
        held = held[np.isin(source.labels[held], source.labels[fitted])]
    if not len(held) or not len(fitted):
        return False
    groups = sorted((held[own] for own in groups_of(domains[held])), key=lambda rows: -len(rows))
    named = [rows for rows in groups[:MOST_NAMED] if len(rows) >= LEAST_DOMAIN_ROWS or len(groups) == 1]
    titles = [str(names[rows[0]]) if folds.kind != "rows" else f"fold {fold + 1}" for rows in named]
    if rest := groups[len(named) :]:
        named, titles = [*named, np.sort(np.concatenate(rest))], [*titles, f"{len(rest):,} other domains"]

    room = max(400, min(WHOLE_ROWS, STAND_IN_CELLS // max(space.schema.batch_width, space.classes)))
    blocks, kinds = [], []
    for rows, title in zip(named, titles, strict=True):
        kept, weights = first_rows(rows, max(room // len(named), room // 10), source.labels, source.weights)
        blocks.append(replace(source.take(kept), weights=weights.astype(np.float32)))
        kinds.append((stand_ins.WHOLE, title))
    whole = Block.joined(blocks)
    records.save(space.held_out_file(fold), (whole.labels, whole.weights))
    measured = [space.schema.places[f.name] for f in space.schema.features if f.kind in ("number", "embedding")]
    numeric, rng = np.concatenate([np.arange(0), *measured]), np.random.default_rng([space.settings.seed, fold])
    size = min(MADE_UP_ROWS if len(space.samples().blocks) > 1 else MADE_UP_ROWS // 2, room // 5)
    for made in stand_ins.made_up(named, source.numbers, numeric, source.labels, size, rng):
        blocks.append(replace(source.take(made.rows), numbers=made.numbers))
        kinds.append((made.kind, titles[made.domain]))
    stops = np.cumsum([len(block) for block in blocks]).tolist()
    each = [StandIn(*kind, stop - len(block), stop) for kind, block, stop in zip(kinds, blocks, stops, strict=True)]
    records.save(space.stand_ins_file(fold), StandIns(Block.joined(blocks), each))
    return True


def _geometry(space: Workspace, source: Block, inputs: tuple[str, ...], domains: Array) -> Geometry:
    assert source.weights is not None
    layout = space.full_schema.layout(inputs)
    size = max(1000, min(5000, 2**20 // max(len(layout.code_counts), 1)))
    kept = first_rows(np.arange(len(source)), size, source.labels, source.weights)[0]
    rows = space.rows_for(source.take(kept))(inputs)
    if rows.dtype == object:  # text has no columns to measure
        encoders: tuple[Encoder, ...] = (Encoder(np.arange(0), (), np.arange(0)),)
    else:
        is_embedding = space.schema.by_name[inputs[0]].kind == "embedding"
        scalings = ["centred"] if is_embedding else catalogue.scalings_of(layout)
        encoders = tuple(fit_encoder(scaling, layout, rows) for scaling in scalings)
    return Geometry.of(
        inputs, encoders, rows, source.labels[kept], space.classes, domains[kept], by_class=inputs == (GENES,)
    )


def _target_parts(space: Workspace, samples: Samples, geometry: Geometry) -> tuple[list[TargetPart], TargetDomains]:
    nothing = samples.blocks["source"].take(slice(0))
    labeled = samples.blocks.get("labeled", nothing)
    role = "target" if len(samples.blocks.get("target", nothing)) >= len(labeled) else "labeled"
    target = samples.blocks.get(role, nothing)
    domains = domains_in(target.domains, len(target)) if len(target) else []
    groups = [rows for _, rows in domains]
    most = max(1000, min(SAMPLE_ROWS, 2**21 // max(space.schema.batch_width, space.classes)))
    encoded = [geometry.encoded(space.rows_for(target.take(rows[:most]))) for rows in groups]
    routes = TargetDomains.of([key for key, _ in domains], encoded, len(geometry.source.mean))
    places = routes.places(geometry.encoded(space.rows_for(labeled)), labeled.domains if len(groups) > 1 else None)
    parts = [
        TargetPart(
            key,
            samples.domain_names.get(key, ""),
            len(rows) / len(target),
            role,
            rows[:most],
            np.flatnonzero(places == i),
        )
        for i, (key, rows) in enumerate(zip(routes.keys.tolist(), groups, strict=True))
    ]
    return parts, routes
