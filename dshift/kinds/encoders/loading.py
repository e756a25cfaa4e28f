"""A pretrained model, loaded once in each process through its own library. No code from a hub is run."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dshift.arrays import Array, spans
from dshift.errors import InputError, UserCodeError
from dshift.io.location import Location, without_secrets
from dshift.kinds.images.pictures import decoded

TEXT, IMAGE = "text", "image"
SECONDS_PER_PRODUCT = 5e-11  # nominal, on one core
PICTURE_STEPS = 130  # the times that a model of pictures uses each weight, about
running = threading.RLock()  # a tokenizer cannot be shared by threads, and PyTorch has threads of its own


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
