"""How `select` uses pretrained encoders: it loads them, races those of each column, and embeds with the survivors.

This module runs the tasks. race.py has the statistics of the race, and precompute.py fills the caches.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.candidates.candidate import Candidate
from dshift.candidates.heads import LogisticHead
from dshift.data.features.feature import Feature
from dshift.data.features.modality import IMAGE, TEXT, Modality, RankLimits, TaskRunner, is_usually_filled
from dshift.data.features.rows import RowBlock, ShuffledTable
from dshift.data.features.schema import Schema
from dshift.data.files.location import Location
from dshift.data.files.redaction import redact_address
from dshift.data.tables.arrow_types import free_texts
from dshift.data.tables.sampling import read_rows_at
from dshift.data.tables.stacked import StackedTable
from dshift.data.tables.table import Table
from dshift.errors import InputError
from dshift.modalities.encoders import hub
from dshift.modalities.encoders.precompute import fill_caches
from dshift.modalities.encoders.pretrained import EncodedColumn, PretrainedEncoder
from dshift.modalities.encoders.race import (
    QUERY_ROWS,
    EncoderEvidence,
    measure_encoder,
    round_sizes,
    surviving_encoders,
)
from dshift.modalities.pictures.files import picture_fingerprints, picture_path
from dshift.options import Options
from dshift.results.modalities import EncoderSummary

ASSUMED_WIDTH = 512  # of an encoder's vectors, until it has been loaded
ASSUMED_BYTES_PER_TOKEN = 4
SPECIAL_TOKENS = 2  # that a tokenizer adds to each text
RUNTIME_BYTES = 800 * 2**20  # PyTorch, the model's library, and a batch on its way through
TOKENISED_TEXTS = 100  # of each column, on which the length of a token is measured
TOKENISED_CHARACTERS = 2000  # of each of those


class EncodersModality(Modality):
    """The columns of text or pictures that are embedded by pretrained encoders, or by the user's own maps of text.

    Args:
        samples: Sampled cells of all the columns that are named in the next two.
        media: `TEXT` or `IMAGE` for each column that the encoders of `--encoder` may read.
        user_maps: For each of the user's `python:` maps of text, the column that it reads.
        options: The options of this `select`.
    """

    def __init__(
        self,
        samples: Mapping[str, pa.Array],
        media: Mapping[str, str],
        user_maps: Mapping[str, str],
        options: Options,
    ) -> None:
        self.columns = list(media)
        self._samples = samples
        self._media = media
        self._user_maps = user_maps
        self._network_names = list(dict.fromkeys(map(hub.resolve_name, options.encoders)))
        self._options = options
        self._features: list[Feature] = []  # the survivors and the user's maps, once `fit` has run

    def planned_features(self) -> list[Feature]:
        """Return an embedding of a typical width for each encoder, since none has been loaded yet."""
        names = (*self._network_names, *self._user_maps)
        return [Feature(name, "embedding", (0.0,) * ASSUMED_WIDTH) for name in names]

    def worker_memory(self, rows: int) -> int:
        """Estimate a worker's bytes. It keeps each network that it has loaded, and may hold one twice as it loads."""
        weight_bytes = [hub.weight_bytes(name) for name in self._network_names]
        if not weight_bytes:
            return 0
        return RUNTIME_BYTES + sum(weight_bytes) + max(weight_bytes)

    def fingerprints(self, tables: Sequence[Table]) -> list[str]:
        """Return fingerprints of the encoders that are local folders, and of the pictures that the tables name."""
        fingerprints = [Location(name).fingerprint() for name in self._network_names if Path(name).is_absolute()]
        for table in tables:
            parts = table.parts if isinstance(table, StackedTable) else [table]
            for part in parts:
                fingerprints += picture_fingerprints(part, self._columns_holding(IMAGE))
        return fingerprints

    def fit(
        self, tasks: TaskRunner, tables: Mapping[str, ShuffledTable], class_sizes: Sequence[int], work: Location
    ) -> tuple[list[Feature], dict[str, Any]]:
        """Race the networks on each column, and return the survivors' features, then those of the user's maps."""
        cache_root = Location.of(self._options.cache or work / "encoded")
        encoders = self._load_encoders(tasks, cache_root, work / "encoders")
        networks = encoders[: len(self._network_names)]
        user_maps = encoders[len(self._network_names) :]
        for encoder in networks:
            if encoder.medium not in self._media.values():
                raise InputError(
                    f"--encoder {encoder.name} reads {encoder.medium}, and {tables['source'].table.name} has no "
                    f"column that plainly holds any. Name it with --{encoder.medium}."
                )

        summaries = []
        for number, (column, medium) in enumerate(self._media.items()):
            entrants = [self._feature(column, encoder, cache_root) for encoder in networks if encoder.medium == medium]
            if entrants:
                checkpoints = work / f"encoder-race-{number}"
                kept, race_summaries = self._race(tasks, tables, entrants, len(class_sizes), checkpoints)
                self._features += kept
                summaries += race_summaries
        for encoder in user_maps:
            feature = self._feature(self._user_maps[encoder.name], encoder, cache_root)
            self._features.append(replace(feature, name=feature.title))
        return self._features, {"encoders": summaries}

    def prepare(self, tasks: TaskRunner, tables: Mapping[str, ShuffledTable], limits: RankLimits) -> None:
        """Encode and cache the rows that the search is about to read."""
        fill_caches(tasks, tables, _encoded_columns(self._features), limits)

    def candidates(self, schema: Schema, pool: tuple[str, ...]) -> list[Candidate]:
        """Return one candidate that reads every encoder and the ordinary columns side by side, if those are several.

        Each encoder already has the candidates that any embedding gets.
        """
        names = tuple(feature.name for feature in self._features if feature.name in schema.by_name)
        if not names or len(names) + len(pool) < 2:
            return []
        described = "every encoder" if len(names) > 1 else "the encoder"
        if pool:
            described += ", with the other columns"
        scaling = "standard" if pool else "centred"
        return [Candidate(f"logits ({described})", schema.layout((*names, *pool)), scaling, LogisticHead())]

    def _columns_holding(self, medium: str) -> list[str]:
        """Return the columns of one medium that the networks may read."""
        return [name for name in self._media if self._media[name] == medium]

    def _load_encoders(self, tasks: TaskRunner, cache_root: Location, checkpoints: Location) -> list[PretrainedEncoder]:
        """Load each encoder on a worker, and return the networks followed by the user's maps."""
        texts = []
        for name in self._columns_holding(TEXT):
            cells = self._samples[name].drop_null()
            stride = 1 + len(cells) // TOKENISED_TEXTS
            texts += [text[:TOKENISED_CHARACTERS] for text in free_texts(cells[::stride], "The source")]
        media = list(self._media.values())
        calls = {}
        for number, name in enumerate(self._network_names):
            calls[str(number)] = partial(PretrainedEncoder.load_latest, name, media, texts)
        for number, (name, column) in enumerate(self._user_maps.items()):
            calls[f"user-{number}"] = partial(PretrainedEncoder.from_user_map, name, self._samples[column], cache_root)
        return tasks.map("Loading the encoders", calls, checkpoints)

    def _feature(self, column: str, encoder: PretrainedEncoder, cache_root: Location) -> Feature:
        """Return the feature that embeds this column with this encoder. Its mean is zero until a race measures it."""
        cells = self._samples[column]
        mean_steps = 1.0
        if encoder.medium == TEXT:
            texts = free_texts(cells, "The source")
            tokens = [len(text.encode()) / ASSUMED_BYTES_PER_TOKEN + SPECIAL_TOKENS for text in texts]
            mean_steps = float(np.minimum(tokens, encoder.max_steps).mean())
        derived = EncodedColumn(
            (column,), optional=False, encoder=encoder, mean_steps=mean_steps, cache_folder=cache_root, verified=True
        )
        name = f"{column} ({encoder.name})"
        mean = (0.0,) * encoder.width
        return Feature(name, "embedding", mean, derived=derived, needs_value=is_usually_filled(cells))

    def _race(
        self,
        tasks: TaskRunner,
        tables: Mapping[str, ShuffledTable],
        features: list[Feature],
        classes: int,
        checkpoints: Location,
    ) -> tuple[list[Feature], list[EncoderSummary]]:
        """Race the encoders of one column on growing samples of the source, until one is left or the rounds end.

        Returns:
            The survivors' features, and each encoder's entry in `result.json`, as of the last round that it ran in.
        """
        total_rows = sum(table.usable_rows for table in tables.values())
        sizes = round_sizes(total_rows)
        summaries = {}
        for size in sizes:
            evidence = _run_round(tasks, tables, features, size, classes, checkpoints)
            encoded_columns = _encoded_columns(features)
            if self._options.exhaustive or size >= total_rows:  # with every row encoded, dropping one saves nothing
                kept = list(range(len(features)))
            else:
                seconds_left = [(total_rows - size) * encoded.row_seconds for encoded in encoded_columns]
                is_final = size == sizes[-1] and len(sizes) > 1  # the first round alone is too small to be final
                kept = surviving_encoders(evidence, seconds_left, last=is_final)
            for index, encoded in enumerate(encoded_columns):
                summaries[encoded.encoder.name] = _summarise(encoded, evidence[index], is_kept=index in kept)
            features = [replace(features[index], mean=tuple(evidence[index].mean.tolist())) for index in kept]
            if len(features) == 1 or self._options.exhaustive:
                break
        return features, list(summaries.values())


def _encoded_columns(features: Sequence[Feature]) -> list[EncodedColumn]:
    """Return how each of these embeddings is derived."""
    return [feature.derived for feature in features if isinstance(feature.derived, EncodedColumn)]


def _run_round(
    tasks: TaskRunner,
    tables: Mapping[str, ShuffledTable],
    features: list[Feature],
    size: int,
    classes: int,
    checkpoints: Location,
) -> list[EncoderEvidence]:
    """Encode `size` source rows and a few of the target with each encoder, and measure each in a task of its own."""
    limits = {"source": size}
    if "target" in tables:
        limits["target"] = QUERY_ROWS
    elif "labeled" in tables:
        limits["labeled"] = QUERY_ROWS
    fill_caches(tasks, tables, _encoded_columns(features), limits)
    calls = {
        f"{size}-{number}": partial(_measure_feature, feature, tables, limits, classes)
        for number, feature in enumerate(features)
    }
    return tasks.map(f"Racing {len(features)} encoders on {size:,} rows", calls, checkpoints)


def _measure_feature(
    feature: Feature, tables: Mapping[str, ShuffledTable], limits: RankLimits, classes: int
) -> EncoderEvidence:
    """Read one encoder's cached vectors of the rows within the limits, and measure the encoder on them."""
    schema = Schema((feature,), compact=True)
    source, *targets = (RowBlock.concat_by_rank(tables[role].scan(schema, 0, limit)) for role, limit in limits.items())
    if np.isnan(source.numbers[:, 0]).all() and isinstance(feature.derived, EncodedColumn):
        _refuse_unreadable_pictures(tables["source"].table, feature.derived, source.positions)
    domains = np.zeros(len(source), int) if source.domains is None else source.domains
    target = targets[0].numbers if targets else source.numbers[:0]
    return measure_encoder(source.numbers, source.labels, domains, target, classes)


def _refuse_unreadable_pictures(table: Table, encoded: EncodedColumn, positions: Array) -> None:
    """Raise an `InputError` if these rows, none of which got a vector, name pictures and are not just missing."""
    column = encoded.inputs[0]
    cells = read_rows_at(table, [column], np.sort(positions)[:20])[0].drop_null().to_pylist()
    if encoded.encoder.medium == IMAGE and cells:
        path = picture_path(cells[0])
        example = f", such as {redact_address(path)!r}" if path else ""
        raise InputError(
            f"No picture in {column!r} of {table.name} could be read, of {len(positions):,} that were tried{example}. "
            "A path must start at the table's folder, or at the working one."
        )


def _summarise(encoded: EncodedColumn, evidence: EncoderEvidence, is_kept: bool) -> EncoderSummary:
    """Return one encoder's entry under `encoders` in `result.json`."""
    encoder = encoded.encoder
    return EncoderSummary(
        name=encoder.name,
        column=encoded.inputs[0],
        revision=encoder.revision,
        dimensions=encoder.width,
        most_tokens=encoder.max_steps if encoder.medium == TEXT else None,
        rows=len(evidence.labels),
        accuracy=evidence.accuracy,
        coverage=evidence.coverage,
        seconds_per_1000_rows=1000 * encoded.row_seconds,
        kept=is_kept,
    )
