"""A pretrained encoder as a feature. It is loaded through its own library, which runs no code from a hub."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dshift.arrays import Array, spans
from dshift.candidates.user import Call
from dshift.errors import InputError, UserCodeError
from dshift.features.derivation import Deriver, FromColumns
from dshift.files.location import Location, without_secrets
from dshift.kinds.encoder_cache import Cache, key_of
from dshift.stored import stored
from dshift.tables.pictures import content_of, decoded
from dshift.tables.table import Batch, Table
from dshift.tables.values import texts_of

TEXT, IMAGE = "text", "image"
SECONDS_PER_PRODUCT = 5e-11  # nominal, on one core
PICTURE_STEPS = 130  # the times that a model of pictures uses each weight, about
running = threading.RLock()  # a tokenizer cannot be shared by threads, and PyTorch has threads of its own
USERS = "python:"
SHARD_ROWS = {TEXT: 1024, IMAGE: 128}


class Loaded(NamedTuple):
    medium: str  # TEXT or IMAGE
    revision: str
    encode: Callable[[Sequence[bytes]], Array]  # rows of length one, and NaN for what cannot be read
    step_seconds: float  # for each token, or each picture
    most_steps: int


def load(name: str, revision: str | None = None) -> Loaded:
    """`name` is a hub's, or the absolute path of a folder."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would break the log's lines
    with running:
        try:
            return _load(name, *(_pinned if revision else _configuration)(name, revision))
        except ImportError as error:
            raise UserCodeError(
                f"--encoder {name} needs the package {error.name or error}, here and on every worker. Install dshift's "
                "`text` extra for text, or its `image` extra for pictures."
            ) from error
        except Exception as error:
            raise UserCodeError(
                f"Cannot load --encoder {name} ({without_secrets(str(error)).splitlines()[0]}). Check its spelling. On "
                "a worker with no network, download the model first, and name a folder that every worker sees."
            ) from error


def _configuration(name: str, revision: str | None) -> tuple[str, str]:
    """The model's config.json, and its revision: a commit of the hub, or a hash of the folder."""
    if Path(name).is_absolute():
        return Path(name, "config.json").read_text("utf-8"), Location(name).fingerprint()[:40]
    from huggingface_hub import hf_hub_download

    file = Path(hf_hub_download(name, "config.json", revision=revision))
    return file.read_text("utf-8"), file.parent.name


_pinned = cache(_configuration)  # the latest revision may change while a worker stands


@cache
def _load(name: str, configuration: str, revision: str) -> Loaded:
    settings, pinned = json.loads(configuration), None if Path(name).is_absolute() else revision
    if "pretrained_cfg" in settings:
        return _of_pictures(revision, *_timm(name, pinned))
    if "num_channels" in settings:
        return _of_pictures(revision, *_transformers(name, pinned))
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, revision=pinned, trust_remote_code=False)

    def encode(contents: Sequence[bytes]) -> Array:  # it batches them by length
        texts = [content.decode() for content in contents]
        return model.encode(texts, normalize_embeddings=True, show_progress_bar=False)

    weights = sum(values.numel() for part, values in model.named_parameters() if "embedding" not in part)
    return Loaded(TEXT, revision, encode, weights * SECONDS_PER_PRODUCT, model.max_seq_length or 512)


def _timm(name: str, revision: str | None) -> tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]:
    import timm

    model = timm.create_model(f"hf-hub:{name}@{revision}" if revision else f"local-dir:{name}", True, num_classes=0)
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model)), model


def _transformers(name: str, revision: str | None) -> tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]:
    from transformers import AutoImageProcessor, AutoModel

    model, processor = (
        kind.from_pretrained(name, revision=revision, trust_remote_code=False)
        for kind in (AutoModel, AutoImageProcessor)
    )

    def features(pixels: Any) -> Any:
        states = model(pixel_values=pixels).last_hidden_state
        return states[:, 0] if states.ndim == 3 else states.mean(dim=(2, 3))  # a transformer's first token

    return model, lambda picture: processor(picture, return_tensors="pt").pixel_values[0], features


def _of_pictures(revision: str, model: Any, prepare: Callable[[Any], Any], features: Callable[[Any], Any]) -> Loaded:
    import torch
    from PIL import Image

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.eval().to(device, memory_format=torch.channels_last)

    def encode(contents: Sequence[bytes]) -> Array:
        parts = []
        for low, high in spans(len(contents), 16):
            pictures = [decoded(content) for content in contents[low:high]]
            pixels = torch.stack([prepare(picture or Image.new("RGB", (32, 32))) for picture in pictures])
            with torch.inference_mode():
                vectors = features(pixels.to(device, memory_format=torch.channels_last))
            parts.append(torch.nn.functional.normalize(vectors).float().cpu().numpy())
            parts[-1][[picture is None for picture in pictures]] = np.nan
        return np.concatenate(parts)

    weights = sum(values.numel() for values in model.parameters())
    return Loaded(IMAGE, revision, encode, weights * PICTURE_STEPS * SECONDS_PER_PRODUCT, 1)


def probes_for(medium: str) -> list[bytes]:
    """Made-up inputs, by whose output a change in an encoder is noticed."""
    if medium == TEXT:
        return [b"A source and a target differ.", "Zwölf Boxkämpfer, 猫".encode()]
    import io

    from PIL import Image

    Image.radial_gradient("L").save(file := io.BytesIO(), "PNG")
    return [file.getvalue()]


def spelled(name: str) -> str:
    """A folder by its absolute path, since a worker may have another working folder."""
    if Path(name).expanduser().is_dir():
        return str(Path(name).expanduser().absolute())
    if name.startswith((".", "/", "~")):
        raise InputError(f"--encoder {name} is no folder. Check the path.")
    return name


@stored("pretrained")
@dataclass(frozen=True)
class Pretrained:
    name: str  # a hub's, a folder's, or python:module:attribute
    medium: str
    revision: str
    probes: Array  # texts of the source, for a user's map, which may know no others
    expected: Array  # its output on the probes
    step_seconds: float = 0.0
    most_steps: int = 1

    @property
    def width(self) -> int:
        return self.expected.shape[1]

    @property
    def identity(self) -> str:
        """The name of its folder in a cache."""
        return identity_of(self.name, self.revision)

    def encode(self, contents: Sequence[bytes]) -> Array:
        if self.name.startswith(USERS):
            return user_vectors(self.name, [content.decode() for content in contents])
        with running:
            return load(self.name, self.revision).encode(contents)

    def verify(self) -> None:
        output = self.encode([text.encode() for text in self.probes] or probes_for(self.medium))
        if not gives(output, self.expected, 0.02):  # a GPU rounds otherwise than a CPU
            raise InputError(
                f"{self.name} no longer gives the output that it gave when it was fitted, at revision {self.revision}. "
                "Restore it, or run select again."
            )


def gives(output: Array, expected: Array, slack: float) -> bool:
    return output.shape == expected.shape and np.allclose(output, expected, rtol=0, atol=slack * np.abs(expected).max())


def identity_of(name: str, revision: str) -> str:
    readable = re.sub(r"\W+", "-", name.rpartition("/")[2])[:60]
    return readable + "-" + hashlib.sha256(f"{name}\n{revision}".encode()).hexdigest()[:16]


def user_vectors(name: str, texts: Sequence[str]) -> Array:
    rows = np.array(texts, object)[:, None]
    return Call(name.removeprefix(USERS), 0, None, rows[:0], None)(rows).astype(np.float32)


def contents_of(table: Table, medium: str, cells: pa.Array) -> list[bytes | None]:
    if medium == TEXT:
        return [text.encode() or None for text in texts_of(cells, table.name)]
    return [content_of(table, cell) for cell in cells.to_pylist()]


def keys_of(table: Table, medium: str, cells: pa.Array) -> Array:
    """A few at a time, since a cell may name a large file."""
    pieces = (contents_of(table, medium, cells[low:high]) for low, high in spans(len(cells), SHARD_ROWS[medium]))
    return np.array([key_of(content) for piece in pieces for content in piece], np.int64)


@stored("embedded")
@dataclass(frozen=True)
class Embedded(FromColumns):
    encoder: Pretrained
    steps: float = 1.0  # tokens in a row of the source, on average
    cache: str | None = None  # these two are never saved with a model
    verified: bool = False

    @property
    def title(self) -> str:
        name = self.encoder.name
        return name if name.startswith(USERS) else f"{name.rpartition('/')[2]} of {self.inputs[0]}"

    @property
    def seconds(self) -> float:
        return self.encoder.step_seconds * self.steps

    @property
    def store(self) -> Cache | None:
        return Cache(Location(self.cache) / self.encoder.identity) if self.cache else None

    def caching(self, folder: Location | None) -> Self:
        return replace(self, cache=folder.url if folder else None, verified=False)

    @cached_property
    def _checked(self) -> Pretrained:
        if not self.verified:
            self.encoder.verify()
        return self.encoder

    def deriver(self, table: Table, span: tuple[int, int], size: int) -> Deriver:
        names = self.columns(table)

        def derive(batch: Batch, rows: Array) -> Array:
            if not names:
                return np.full((len(rows), self.encoder.width), np.nan)
            return self.vectors(table, batch.others[names[0]].take(rows))

        return derive

    @property
    def reads_text(self) -> bool:
        return self.encoder.medium == "text"

    def of_texts(self, table: Table, texts: pa.Array) -> Array:
        return self.vectors(table, texts)

    def vectors(self, table: Table, cells: pa.Array) -> Array:
        """NaN for a cell that is blank, or cannot be read."""
        medium, store = self.encoder.medium, self.store
        keys, firsts, groups = np.unique(keys_of(table, medium, cells), return_index=True, return_inverse=True)
        vectors = np.full((len(keys), self.encoder.width), np.nan, np.float32)
        held, pieces = store.look_up(keys) if store else (np.arange(0), [])
        vectors[held] = np.concatenate([vectors[:0], *pieces])
        missing = np.setdiff1d(np.flatnonzero(keys), held)
        for low, high in spans(len(missing), SHARD_ROWS[medium]):
            rows = missing[low:high]
            contents = contents_of(table, medium, cells.take(firsts[rows]))
            vectors[rows] = self._encoded(table, [content or b"" for content in contents])
            if store:
                store.add(keys[rows], vectors[rows])
        return vectors[groups]

    def _encoded(self, table: Table, contents: list[bytes]) -> Array:
        encoder = self._checked
        try:
            return encoder.encode(contents)
        except UserCodeError:
            raise
        except InputError as error:
            raise InputError(f"{table.name}, column {self.inputs[0]!r}: {error}") from error
