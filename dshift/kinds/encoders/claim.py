"""What `select` makes of encoders: it loads them, races them, and embeds what it will read with the survivors."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.errors import InputError
from dshift.io.columns.schema import Feature, Schema
from dshift.io.formats.joined import StackedTable
from dshift.io.location import Location
from dshift.io.rows import Block, Rows
from dshift.io.table import Table
from dshift.io.values import texts_of
from dshift.kinds.claim import Claim, Limits, Tasks, is_usually_filled
from dshift.kinds.encoders import loading, race
from dshift.kinds.encoders.cache import Cache, key_of
from dshift.kinds.encoders.embedded import USERS, Embedded, Pretrained, gives, identity_of, user_vectors
from dshift.kinds.encoders.spreading import encode_once
from dshift.kinds.images.marks import picture_marks
from dshift.maps.candidate import Candidate
from dshift.maps.heads import LogitsHead
from dshift.maps.user import module_mark
from dshift.options import Options

GUESSED_WIDTH = 512
BYTES_IN_A_TOKEN = 4
USERS_SLACK = 1e-3


class EncodersClaim(Claim):
    def __init__(
        self,
        cells: Mapping[str, pa.Array],
        media: Mapping[str, str],
        user_maps: Mapping[str, str],
        options: Options,
    ) -> None:
        """`media` says what each column holds that the named encoders may read. `user_maps` has the column of each
        of the user's maps of text. `cells` are the first of all those columns."""
        self._cells, self._media, self._user_maps = cells, media, user_maps
        self._names, self._options = list(dict.fromkeys(map(loading.spelled, options.encoders))), options
        self._kept: list[Feature] = []
        self.columns = list(media)

    def drafts(self) -> list[Feature]:
        return [Feature(name, "embedding", (0.0,) * GUESSED_WIDTH) for name in (*self._names, *self._user_maps)]

    def marks(self, tables: Sequence[Table]) -> list[str]:
        folders = [Location(name).fingerprint() for name in self._names if Path(name).is_absolute()]
        pictures = [name for name, medium in self._media.items() if medium == loading.IMAGE]
        parts = [part for table in tables for part in (table.parts if isinstance(table, StackedTable) else [table])]
        return [*folders, *(mark for part in parts for mark in picture_marks(part, pictures))]

    def fit(
        self, tasks: Tasks, tables: Mapping[str, Rows], class_sizes: Sequence[int], work: Location
    ) -> tuple[list[Feature], dict[str, Any]]:
        cache = Location.of(self._options.cache or work / "encoded")
        opening = {str(i): partial(_opened, name) for i, name in enumerate(self._names)}
        for i, (name, column) in enumerate(self._user_maps.items()):
            opening[f"user-{i}"] = partial(_users_own, name, self._cells[column], cache)
        opened: list[Pretrained] = tasks.map("Loading the encoders", opening, work / "encoders")
        named, lines = opened[: len(self._names)], []
        if idle := [encoder for encoder in named if encoder.medium not in self._media.values()]:
            raise InputError(
                f"--encoder {idle[0].name} reads {idle[0].medium}, and {tables['source'].table.name} has no "
                f"column that plainly holds any. Name it with --{idle[0].medium}."
            )
        for number, (column, medium) in enumerate(self._media.items()):
            entrants = [self._feature(column, encoder, cache) for encoder in named if encoder.medium == medium]
            if entrants:
                lines += self._race(tasks, tables, entrants, len(class_sizes), work / f"encoder-race-{number}")
        users = [self._feature(self._user_maps[encoder.name], encoder, cache) for encoder in opened[len(named) :]]
        self._kept += [replace(feature, name=feature.title) for feature in users]
        return self._kept, {"encoders": lines}

    def _feature(self, column: str, encoder: Pretrained, cache: Location) -> Feature:
        cells, steps = self._cells[column], 1.0
        if encoder.medium == loading.TEXT:
            tokens = [len(text.encode()) / BYTES_IN_A_TOKEN + 2 for text in texts_of(cells, "The source")]
            steps = float(np.minimum(tokens, encoder.most_steps).mean())
        embedded = Embedded((column,), False, encoder, steps, cache.url, verified=True)
        name, mean = f"{column} ({encoder.name})", (0.0,) * encoder.width
        return Feature(name, "embedding", mean, derived=embedded, needed=is_usually_filled(cells))

    def _race(
        self, tasks: Tasks, tables: Mapping[str, Rows], features: list[Feature], classes: int, work: Location
    ) -> list[dict[str, Any]]:
        """Keeps the survivors, and returns each encoder's line of the result."""
        rows, lines = sum(table.count for table in tables.values()), {}
        sizes = [size for size in race.ROUNDS if size == race.ROUNDS[0] or 4 * size <= rows]
        target = {role: race.TARGET_ROWS for role in ("labeled", "target") if role in tables}
        for size in sizes:
            limits = {"source": size, **dict(list(target.items())[-1:])}
            encode_once(tasks, tables, _derivations(features), limits)
            weighing = {f"{size}-{i}": partial(_weigh, f, tables, limits, classes) for i, f in enumerate(features)}
            entrants = tasks.map(f"Racing {len(features)} encoders on {size:,} rows", weighing, work)
            left = [max(0, rows - size) * embedded.seconds for embedded in _derivations(features)]
            kept = race.survivors(entrants, left, last=size == sizes[-1] != sizes[0])
            kept = list(range(len(features))) if self._options.exhaustive or size >= rows else kept
            for place, (embedded, entrant) in enumerate(zip(_derivations(features), entrants, strict=True)):
                lines[embedded.encoder.name] = _line(embedded, entrant, place in kept)
            features = [replace(features[place], mean=tuple(entrants[place].mean.tolist())) for place in kept]
            if len(features) == 1 or self._options.exhaustive:
                break
        self._kept += features
        return list(lines.values())

    def prepare(self, tasks: Tasks, tables: Mapping[str, Rows], limits: Limits) -> None:
        encode_once(tasks, tables, _derivations(self._kept), limits)

    def candidates(self, schema: Schema, pool: tuple[str, ...]) -> list[Candidate]:
        """Each encoder has the heads of any embedding. These read them all side by side."""
        names = tuple(feature.name for feature in self._kept if feature.name in schema.by_name)
        if not names or len(names) + len(pool) < 2:
            return []
        title = (
            f"logits ({'every encoder' if len(names) > 1 else 'the encoder'}{', with the other columns' * bool(pool)})"
        )
        return [Candidate(title, schema.layout((*names, *pool)), "standard" if pool else "centred", LogitsHead())]


def _derivations(features: Sequence[Feature]) -> list[Embedded]:
    return [feature.derived for feature in features if isinstance(feature.derived, Embedded)]


def _opened(name: str) -> Pretrained:
    with loading.running:
        loaded = loading.load(name)
        expected = loaded.encode(loading.probes_for(loaded.medium))
    costs = loaded.step_seconds, loaded.most_steps
    return Pretrained(name, loaded.medium, loaded.revision, np.zeros(0, object), expected, *costs)


def _users_own(name: str, cells: pa.Array, cache: Location) -> Pretrained:
    texts = list(dict.fromkeys(filter(None, texts_of(cells, "The source"))))[:4]
    probes = sorted(texts, key=lambda text: key_of(text.encode()))
    if not probes:
        raise InputError(f"The text that {name} reads is blank in the source's first rows. Check its `text_column`.")
    revision, keys = module_mark(name.removeprefix(USERS)), np.array([key_of(text.encode()) for text in probes])
    expected, store = user_vectors(name, probes), Cache(cache / identity_of(name, revision))
    held, pieces = store.look_up(keys)
    if not (store.is_empty() or (len(held) and gives(np.concatenate(pieces), expected[held], USERS_SLACK))):
        # Its weights, or anything else that its code reads, may have changed since those vectors were kept.
        outputs = np.round(expected / (np.abs(expected).max() or 1), 3) + 0.0
        revision = hashlib.sha256(revision.encode() + keys.tobytes() + outputs.tobytes()).hexdigest()
        store = Cache(cache / identity_of(name, revision))
    if not store.holds(keys).all():
        store.add(keys, expected)
    return Pretrained(name, loading.TEXT, revision, np.array(probes, object), expected)


def _weigh(feature: Feature, tables: Mapping[str, Rows], limits: Limits, classes: int) -> race.Entrant:
    schema = Schema((feature,), compact=True)
    source, *targets = (Block.in_order(tables[role].scan(schema, 0, limit)) for role, limit in limits.items())
    domains = np.zeros(len(source), int) if source.domains is None else source.domains
    target = targets[0].numbers if targets else source.numbers[:0]
    return race.entrant_of(source.numbers, source.labels, domains, target, classes)


def _line(embedded: Embedded, entrant: race.Entrant, kept: bool) -> dict[str, Any]:
    encoder = embedded.encoder
    return {
        "name": encoder.name,
        "column": embedded.inputs[0],
        "revision": encoder.revision,
        "dimensions": encoder.width,
        "rows": len(entrant.labels),
        "accuracy": entrant.accuracy,
        "coverage": entrant.coverage,
        "seconds_per_1000_rows": 1000 * embedded.seconds,
        "kept": kept,
    }
