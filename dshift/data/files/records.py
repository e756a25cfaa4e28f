"""Serialising nested dataclasses, lists, dicts and arrays without pickle.

A value is encoded as a tree of JSON, in which a dataclass is its tag and its fields (see `dshift.stored`), and an array
is a reference to binary data beside the tree. Reading can build only the classes that are marked `stored`, so a file
cannot run code. Each *record* in a file is one such value, followed by its CRC32C checksum.

There are two containers. `to_bytes` makes a NumPy `.npz` archive, which later releases must be able to read. `pack` is
quicker, and is for scratch files.
"""

import dataclasses
import io
import json
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from dshift.arrays import Array, spans
from dshift.data.files.location import Location
from dshift.errors import DamagedError, InputError
from dshift.stored import STORED_NAMES, TAG_OF_CLASS, UPGRADES, from_stored_fields

CHECKSUM_BYTES = 4
PARALLEL_READS = 8
# NumPy parses an array's header with `ast`, which in Python 3.11 raises a SystemError if two threads do so at once.
_HEADER_LOCK = threading.Lock()


class _NamedArray(NamedTuple):
    """An array that was met while encoding a value, and the name by which the tree refers to it."""

    name: str
    array: Array


def checksum(content: bytes) -> bytes:
    """Return the CRC32C of some bytes in little-endian order, as zarr's codec also stores it."""
    return google_crc32c.value(content).to_bytes(CHECKSUM_BYTES, "little")


def has_valid_checksum(stored: bytes) -> bool:
    """Return whether these bytes are some content followed by its checksum."""
    return len(stored) > CHECKSUM_BYTES and checksum(stored[:-CHECKSUM_BYTES]) == stored[-CHECKSUM_BYTES:]


def to_bytes(value: Any) -> bytes:
    """Serialise a value as an `.npz` archive of its arrays and its tree of JSON."""
    arrays: dict[int, _NamedArray] = {}
    tree = json.dumps(_encode(value, arrays)).encode()
    buffer = io.BytesIO()
    # NumPy names its positional arguments arr_0, arr_1 and so on, as the tree does.
    np.savez(buffer, *(named.array for named in arrays.values()), tree=np.frombuffer(tree, np.uint8))
    return buffer.getvalue()


def from_bytes(content: bytes, name: str) -> Any:
    """Rebuild the value that `to_bytes` serialised. `name` is what messages call its file."""
    with _HEADER_LOCK, np.load(io.BytesIO(content), allow_pickle=False) as archive:
        arrays = dict(archive)
    return _decode(json.loads(arrays["tree"].tobytes()), arrays, name)


def pack(value: Any) -> bytes:
    """Serialise a value for a scratch file that only this release reads: a line of JSON, then the arrays' raw bytes.

    NumPy's archive takes ten times as long for a value with many small arrays.
    """
    arrays: dict[int, _NamedArray] = {}
    tree = _encode(value, arrays)
    layouts = {}
    buffers = []
    for name, array in arrays.values():
        order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        layouts[name] = (array.dtype.str, array.shape, order)
        buffers.append(array.ravel(order).view(np.uint8).data)
    return b"".join([json.dumps([tree, layouts]).encode(), b"\n", *buffers])


def unpack(content: bytes, name: str) -> Any:
    """Rebuild the value that `pack` serialised. `name` is what messages call its file."""
    offset = content.index(b"\n") + 1
    tree, layouts = json.loads(content[:offset])
    arrays = {}
    for key, (dtype, shape, order) in layouts.items():
        flat = np.frombuffer(content, dtype, math.prod(shape), offset)
        arrays[key] = flat.copy().reshape(shape, order=order)
        offset += flat.nbytes
    return _decode(tree, arrays, name)


def save(location: Location, value: Any) -> None:
    """Write a value to a file atomically, in the lasting format and with a checksum."""
    write(location, to_bytes(value))


def load(location: Location) -> Any:
    """Read the value that `save` wrote."""
    return from_bytes(read(location), str(location))


def load_each(files: Sequence[Location]) -> Iterator[Any]:
    """Yield the value in each file in turn. A few are read at once, to hide the storage's latency."""
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        for low, high in spans(len(files), PARALLEL_READS):
            yield from pool.map(load, files[low:high])


def write(location: Location, content: bytes) -> None:
    """Write bytes to a file atomically, followed by their checksum."""
    location.write(content, checksum(content))


def read(location: Location, start: int | None = None, stop: int | None = None) -> bytes:
    """Read a file, or one record's range of bytes within it, and return the content without its checksum.

    Raises:
        DamagedError: If the checksum does not match.
    """
    stored = location.read(start, stop)
    content = stored[:-CHECKSUM_BYTES]
    if not content or checksum(content) != stored[-CHECKSUM_BYTES:]:
        raise DamagedError(
            f"{location} is corrupt: its checksum does not match. Restore it, or rerun with --overwrite."
        )
    return content


def save_many(location: Location, values: Iterable[Any]) -> list[int]:
    """Write several values to one scratch file, so that `load_range` can read each alone.

    Returns:
        The offset in bytes at which each value starts, and then the size of the file.
    """
    offsets = [0]
    with location.atomic_write() as path, path.open("wb") as file:
        for value in values:
            content = pack(value)
            file.write(content)
            file.write(checksum(content))
            offsets.append(offsets[-1] + len(content) + CHECKSUM_BYTES)
    return offsets


def load_range(location: Location, start: int, stop: int) -> Any:
    """Read the value that lies between two consecutive offsets that `save_many` returned."""
    return unpack(read(location, start, stop), str(location))


def walk_dataclasses(value: Any) -> Iterator[Any]:
    """Yield every dataclass instance within a nested value, each before those that it holds."""
    children: Iterable[Any] = ()
    if dataclasses.is_dataclass(value):
        yield value
        children = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        children = value.values()
    elif isinstance(value, list | tuple):
        children = value
    for child in children:
        yield from walk_dataclasses(child)


def _encode(value: Any, arrays: dict[int, _NamedArray]) -> Any:
    """Encode a value as a tree that JSON can hold.

    Args:
        value: The value.
        arrays: Gains the value's numeric arrays, each under its `id`, so that one which is shared is stored once.
    """
    if type(value) in (str, float, int, bool):
        return value
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return {"text": value.tolist(), "shape": value.shape}
        if id(value) not in arrays:
            arrays[id(value)] = _NamedArray(f"arr_{len(arrays)}", value)
        return {"array": arrays[id(value)].name}
    if dataclasses.is_dataclass(value):
        tag = TAG_OF_CLASS[type(value)]
        stored_names = STORED_NAMES[tag]
        names = [field.name for field in dataclasses.fields(value)]
        fields = {stored_names.get(name, name): _encode(getattr(value, name), arrays) for name in names}
        return {"tag": tag, "fields": fields}
    if isinstance(value, dict):  # as pairs, since JSON's keys could only be text
        return {"pairs": [[key, _encode(item, arrays)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_encode(item, arrays) for item in value]}
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _decode(node: Any, arrays: dict[str, Array], file: str) -> Any:
    """Rebuild the value that `_encode` made this tree of, upgrading any class of an earlier format."""
    match node:
        case str() | float() | int():
            return node
        case list():
            return [_decode(item, arrays, file) for item in node]
        case {"tuple": items}:
            return tuple(_decode(items, arrays, file))
        case {"pairs": pairs}:
            return {key: _decode(item, arrays, file) for key, item in pairs}
        case {"array": name}:
            return arrays[name]
        case {"text": text, "shape": shape}:
            return np.array(text, object).reshape(shape)
        case {"tag": tag, "fields": fields} | {"kind": tag, "fields": fields}:  # format 1 said "kind"
            values = {name: _decode(item, arrays, file) for name, item in fields.items()}
            try:
                return UPGRADES[tag](values) if tag in UPGRADES else from_stored_fields(tag, values)
            except (KeyError, TypeError) as error:
                raise InputError(
                    f"{file} holds a kind of {tag!r} that this dshift cannot read. Upgrade dshift."
                ) from error
    return node
