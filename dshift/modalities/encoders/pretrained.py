"""A pretrained encoder as it is stored with a model, and the feature that it derives from a column.

A model stores no weights of an encoder. It stores its name and revision, and its output on a few fixed inputs, the
probes. Running the probes again shows whether the encoder that is loaded later is still the same one.

An encoder is a network from a hub or a folder, or a map of text that the user wrote, named `python:module:attribute`.
"""

import contextlib
import hashlib
import io
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array, spans
from dshift.candidates.user import UserCall, module_hash
from dshift.data.features.derivation import ColumnDerivation, Deriver
from dshift.data.features.modality import IMAGE, TEXT
from dshift.data.files.location import Location
from dshift.data.tables.arrow_types import as_text, free_texts
from dshift.data.tables.table import Batch, Table
from dshift.errors import InputError
from dshift.modalities.encoders import hub
from dshift.modalities.encoders.cache import Cache, content_key
from dshift.modalities.encoders.networks import PICTURES_AT_ONCE, Network, NetworkSettings, inspect_model, load_network
from dshift.modalities.pictures.files import read_picture
from dshift.modalities.pictures.pixels import has_high_bit_depth
from dshift.stored import stored

USER_MAP_PREFIX = "python:"
USER_MAP_PROBES = 4
SHARD_ROWS = {TEXT: 1024, IMAGE: 128}  # in one shard of a cache, at most
# How far an output on the probes may move, as a share of its largest value.
TOLERANCE = 0.02  # a GPU rounds otherwise than a CPU
USER_MAP_CACHE_TOLERANCE = 1e-3  # for the vectors that are cached for a user's map to be used again

_network_lock = threading.RLock()  # a tokenizer cannot be shared by threads, and PyTorch has threads of its own
_networks: dict[tuple[str, NetworkSettings], Network] = {}  # that this process has loaded, by `cache_name`


def standard_probes(medium: str) -> list[bytes]:
    """Return the made-up texts or picture by whose vectors a change in a network is noticed."""
    if medium == TEXT:
        return [b"A source and a target differ.", "Zwölf Boxkämpfer, 猫".encode()]
    from PIL import Image

    file = io.BytesIO()
    Image.radial_gradient("L").save(file, "PNG")
    return [file.getvalue()]


@stored("pretrained", probe_vectors="expected", max_steps="most_steps", settings="usage", bytes_per_token="token_bytes")
@dataclass(frozen=True)
class PretrainedEncoder:
    """One revision of an encoder of text or pictures, whose weights are loaded when it is first run."""

    name: str  # on a hub, or a folder's path, or python:module:attribute
    medium: str  # `TEXT` or `IMAGE`
    revision: str
    probes: Array  # texts of the source, for a user's map, which may know no others. A network has the standard ones
    probe_vectors: Array  # its output on the probes
    step_seconds: float = 0.0  # the nominal cost of one token, or of one picture
    max_steps: int = 1  # the most tokens that it reads of a text
    settings: NetworkSettings = field(default_factory=NetworkSettings)
    bytes_per_token: float = 0.0  # in the source's texts, on average

    @classmethod
    def load_latest(cls, name: str, media: Sequence[str], texts: list[str]) -> "PretrainedEncoder":
        """Load a network at its latest revision, and record its output on the probes.

        Args:
            name: Its name on the hub, or the absolute path of its folder.
            media: The media that the source has.
            texts: Some of the source's texts, on which the length of a token is measured.
        """
        with _network_lock, hub.loading_errors(name):
            files = hub.latest_files(name)
            medium, settings = inspect_model(files, media)
            loaded = load_network(files, medium, settings)
            probe_vectors = loaded.encode(standard_probes(medium))
            token_count = loaded.count_tokens(texts) if medium == TEXT else 0
            encoder = cls(
                name=name,
                medium=medium,
                revision=files.revision,
                probes=np.zeros(0, object),
                probe_vectors=probe_vectors,
                step_seconds=loaded.step_seconds,
                max_steps=loaded.max_steps,
                settings=settings,
                bytes_per_token=len("".join(texts).encode()) / token_count if token_count else 0.0,
            )
            _networks[encoder.cache_name, settings] = loaded
        return encoder

    @classmethod
    def from_user_map(cls, name: str, cells: pa.Array, cache_root: Location) -> "PretrainedEncoder":
        """Wrap a user's map of text, under a revision whose cached vectors it still reproduces.

        Args:
            name: Its name, as python:module:attribute.
            cells: A sample of the source's column that it reads, from which its probes are taken.
            cache_root: The folder that holds each encoder's cache.
        """
        distinct_texts = list(dict.fromkeys(filter(None, free_texts(cells, "The source"))))
        probes = sorted(distinct_texts[:USER_MAP_PROBES], key=lambda text: content_key(text.encode()))
        if not probes:
            raise InputError(f"The text that {name} reads is blank all through the source. Check its `text_column`.")
        revision = module_hash(name.removeprefix(USER_MAP_PREFIX))
        keys = np.array([content_key(text.encode()) for text in probes])
        vectors = _run_user_map(name, probes)

        cache = Cache(cache_root / _cache_name(name, revision))
        if not _cache_agrees(cache, keys, vectors):
            # Its weights, or anything else that its code reads, may have changed since those vectors were cached.
            rounded = np.round(vectors / (np.abs(vectors).max() or 1), 3) + 0.0  # adding zero turns -0.0 into 0.0
            revision = hashlib.sha256(revision.encode() + keys.tobytes() + rounded.tobytes()).hexdigest()
            cache = Cache(cache_root / _cache_name(name, revision))
        if not cache.holds(keys).all():
            cache.add(keys, vectors)
        return cls(name, TEXT, revision, np.array(probes, object), vectors)

    @property
    def width(self) -> int:
        """The number of dimensions of its vectors."""
        return self.probe_vectors.shape[1]

    @property
    def cache_name(self) -> str:
        """The name of its folder in a cache, which changes with its revision and its settings."""
        settings = (self.settings.prompt, self.settings.pooling, self.settings.as_float32)
        suffix = repr(settings) if any(settings) else ""
        return _cache_name(self.name, self.revision + suffix)

    @property
    def runs_user_code(self) -> bool:
        """Whether it is a `python:` map, which `verify` can check without a download."""
        return self.name.startswith(USER_MAP_PREFIX)

    def encode(self, contents: Sequence[bytes]) -> Array:
        """Return vectors of shape (contents, width), for texts in UTF-8 or for the bytes of pictures' files."""
        if self.runs_user_code:
            return _run_user_map(self.name, [content.decode() for content in contents])
        with _network_lock:
            key = (self.cache_name, self.settings)
            if key not in _networks:
                _networks[key] = self._load_network()
            return _networks[key].encode(contents)

    def _load_network(self) -> Network:
        """Load the network from this machine's files, and ask the hub only if those are absent or incomplete."""
        with hub.loading_errors(self.name):
            files = hub.local_files(self.name, self.revision)
            if files and Path(self.name).is_absolute():
                return load_network(files, self.medium, self.settings)
            if files:
                with contextlib.suppress(Exception):
                    downloaded = load_network(files, self.medium, self.settings)
                    if _are_close(downloaded.encode(standard_probes(self.medium)), self.probe_vectors, TOLERANCE):
                        return downloaded
            return load_network(hub.ModelFiles(self.name, self.revision, None), self.medium, self.settings)

    def cache_keys(self, table: Table, cells: pa.Array) -> Array:
        """Return each cell's key in the cache. The cells are read one at a time, since each may name a large file."""

        def key(content: bytes | None) -> int:
            if content and self.settings.stretch_contrast and has_high_bit_depth(content):
                content += b"stretched"  # a cache may hold this picture's vector from before contrast was stretched
            return content_key(content)

        return np.fromiter(map(key, _cell_contents(table, self.medium, cells)), np.int64, len(cells))

    def verify(self) -> None:
        """Raise an `InputError` unless it still gives the recorded output on its probes."""
        probes = [text.encode() for text in self.probes] or standard_probes(self.medium)
        if not _are_close(self.encode(probes), self.probe_vectors, TOLERANCE):
            raise InputError(
                f"{self.name} no longer gives the output that it gave when it was fitted, at revision {self.revision}. "
                "Restore it, or run select again."
            )


def _are_close(vectors: Array, expected: Array, tolerance: float) -> bool:
    """Return whether two arrays have one shape, and differ by at most this share of the largest expected value."""
    if vectors.shape != expected.shape:
        return False
    return np.allclose(vectors, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def _cache_agrees(cache: Cache, keys: Array, vectors: Array) -> bool:
    """Return whether the cache is empty, or holds some of these keys, with nearly these vectors."""
    found, cached = cache.look_up(keys)
    if cache.is_empty():
        return True
    return len(found) > 0 and _are_close(np.concatenate(cached), vectors[found], USER_MAP_CACHE_TOLERANCE)


def _cache_name(name: str, revision: str) -> str:
    """Return a folder's name that starts readably, and ends in a hash of the encoder's name and revision."""
    readable = re.sub(r"\W+", "-", name.rpartition("/")[2])[:60]
    return readable + "-" + hashlib.sha256(f"{name}\n{revision}".encode()).hexdigest()[:16]


def _run_user_map(name: str, texts: Sequence[str]) -> Array:
    """Return the vectors that a user's `python:` map gives to these texts."""
    rows = np.array(texts, object)[:, None]
    user_map = UserCall(name.removeprefix(USER_MAP_PREFIX), 0, None, rows[:0], None)  # with no rows to fit or check on
    return user_map(rows).astype(np.float32)


def _cell_contents(table: Table, medium: str, cells: pa.Array) -> Iterator[bytes | None]:
    """Yield the bytes of each cell's text or picture, and None for a missing value."""
    if medium == TEXT:
        return (text.encode() or None for text in free_texts(cells, table.name))
    return (read_picture(table, cell.as_py()) for cell in cells)


@stored("embedded", mean_steps="steps", cache_folder="cache")
@dataclass(frozen=True)
class EncodedColumn(ColumnDerivation):
    """The embedding of one column by one encoder. Each distinct cell is encoded once, and its vector is cached."""

    encoder: PretrainedEncoder
    mean_steps: float = 1.0  # tokens in a row of the source, on average; or one picture
    # The last two belong to one job, and are reset before a model is saved.
    cache_folder: Location | None = None  # which holds each encoder's cache
    verified: bool = False  # whether the encoder is already known to give its recorded output

    @property
    def title(self) -> str:
        """What its candidates are named after: the encoder and the column, or the user's map."""
        if self.encoder.runs_user_code:
            return self.encoder.name
        short_name = self.encoder.name.rpartition("/")[2]
        return f"{short_name} of {self.inputs[0]}"

    @property
    def row_seconds(self) -> float:
        """The nominal CPU seconds that it takes to encode a row."""
        return self.encoder.step_seconds * self.mean_steps

    @property
    def picture_columns(self) -> tuple[str, ...]:
        """The column whose cells it reads as pictures, if it is an image encoder."""
        return self.inputs[:1] if self.encoder.medium == IMAGE else ()

    @property
    def reads_text(self) -> bool:
        """Whether its encoder reads text."""
        return self.encoder.medium == TEXT

    @property
    def cache(self) -> Cache | None:
        """The cache of its encoder's vectors, if it has one."""
        return Cache(self.cache_folder / self.encoder.cache_name) if self.cache_folder else None

    def with_cache(self, folder: Location | None) -> Self:
        """Return a copy that caches its vectors in this folder, or nowhere, and that verifies its encoder anew."""
        return replace(self, cache_folder=folder, verified=False)

    @cached_property
    def _verified_encoder(self) -> PretrainedEncoder:
        """The encoder, which is verified on first use. So a batch that is wholly cached never loads it."""
        if not self.verified:
            self.encoder.verify()
        return self.encoder

    def deriver(self, table: Table, span: tuple[int, int], size: int) -> Deriver:
        """Return the function that embeds the rows of a batch. It gives NaN if the table lacks the column."""
        names = self.columns(table)

        def derive(batch: Batch, rows: Array) -> Array:
            if not names:
                return np.full((len(rows), self.encoder.width), np.nan)
            return self.embed(table, batch.others[names[0]].take(rows))

        return derive

    def truncation_counts(self, table: Table, batch: Batch) -> dict[str, int]:
        """Estimate from their bytes how many of the batch's texts the encoder truncates, by the words for its limit."""
        encoder = self.encoder
        names = self.columns(table)
        if not (encoder.bytes_per_token and names):
            return {}
        lengths = pc.binary_length(as_text(batch.others[names[0]]))
        truncated = pc.sum(pc.greater(lengths, encoder.bytes_per_token * encoder.max_steps)).as_py()
        if not truncated:
            return {}
        return {f"the {encoder.max_steps:,} tokens that {encoder.name} reads of {names[0]!r}": truncated}

    def values_for_texts(self, table: Table, texts: pa.Array) -> Array:
        """Return the vectors that the rows would have if the column held these texts."""
        return self.embed(table, texts)

    def embed(self, table: Table, cells: pa.Array) -> Array:
        """Return the cells' vectors, from the cache where it has them, and cache the rest.

        Returns:
            An array of shape (cells, width), with NaN for a cell that is a missing value or cannot be read.
        """
        cell_keys = self.encoder.cache_keys(table, cells)
        keys, first_cells, key_indices = np.unique(cell_keys, return_index=True, return_inverse=True)
        vectors = np.full((len(keys), self.encoder.width), np.nan, np.float32)
        cache = self.cache
        found = np.arange(0)
        if cache:
            found, cached = cache.look_up(keys)
            vectors[found] = np.concatenate([vectors[:0], *cached])

        medium = self.encoder.medium
        uncached = np.setdiff1d(np.flatnonzero(keys), found)  # a missing value's key is zero
        for shard_start, shard_stop in spans(len(uncached), SHARD_ROWS[medium]):
            shard = uncached[shard_start:shard_stop]
            batch_size = PICTURES_AT_ONCE if medium == IMAGE else len(shard)
            for start, stop in spans(len(shard), batch_size):
                batch = shard[start:stop]
                contents = _cell_contents(table, medium, cells.take(first_cells[batch]))
                vectors[batch] = self._verified_encoder.encode([content or b"" for content in contents])
            if cache:
                cache.add(keys[shard], vectors[shard])
        return vectors[key_indices]
