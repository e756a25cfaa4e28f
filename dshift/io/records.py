"""Trees of dataclasses, lists and arrays as one checksummed file of JSON and arrays. Nothing is pickled."""

import dataclasses
import io
import json
from collections.abc import Iterable
from typing import Any

import google_crc32c
import numpy as np

from dshift.arrays import Array
from dshift.errors import UnreadableError
from dshift.io.location import Location


def checksum(content: bytes) -> bytes:
    return google_crc32c.value(content).to_bytes(4, "little")


def save(location: Location, value: Any) -> None:
    arrays: list[Array] = []
    tree = json.dumps(_flatten(value, arrays)).encode()
    buffer = io.BytesIO()
    np.savez(buffer, *arrays, tree=np.frombuffer(tree, np.uint8))
    content = buffer.getvalue()
    with location.writing() as path, path.open("wb") as file:
        file.write(content)
        file.write(checksum(content))


def load(location: Location, kinds: Iterable[type] = ()) -> Any:
    """What was saved. Only the dataclasses in `kinds` can be made."""
    content = location.read()
    content, stored = content[:-4], content[-4:]
    if not content or checksum(content) != stored:
        raise UnreadableError(
            f"{location} is corrupt: its checksum does not match. Restore it, or rerun with --overwrite."
        )
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return _rebuild(json.loads(arrays["tree"].tobytes()), arrays, {kind.__name__: kind for kind in kinds})


def _flatten(value: Any, arrays: list[Array]) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return {"text": value.tolist(), "shape": value.shape}
        arrays.append(value)
        return {"array": f"arr_{len(arrays) - 1}"}
    if dataclasses.is_dataclass(value):
        fields = {field.name: _flatten(getattr(value, field.name), arrays) for field in dataclasses.fields(value)}
        return {"kind": type(value).__name__, "fields": fields}
    if isinstance(value, dict):
        return {"pairs": [[key, _flatten(item, arrays)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_flatten(item, arrays) for item in value]}
    if isinstance(value, list):
        return [_flatten(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _rebuild(node: Any, arrays: Any, kinds: dict[str, type]) -> Any:
    match node:
        case list():
            return [_rebuild(item, arrays, kinds) for item in node]
        case {"tuple": items}:
            return tuple(_rebuild(items, arrays, kinds))
        case {"pairs": pairs}:
            return {key: _rebuild(item, arrays, kinds) for key, item in pairs}
        case {"array": name}:
            return arrays[name]
        case {"text": text, "shape": shape}:
            return np.array(text, object).reshape(shape)
        case {"kind": kind, "fields": fields}:
            return kinds[kind](**{name: _rebuild(item, arrays, kinds) for name, item in fields.items()})
    return node
