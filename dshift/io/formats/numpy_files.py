"""`.npy` and `.npz` files, a slice at a time."""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from dshift.arrays import Array
from dshift.errors import InputError
from dshift.io.formats.matrices import Arrays, grouped
from dshift.io.location import Location


class NpyReader:
    """Rows of an array in a seekable stream. Unlike a memory map, this works on S3 and inside an archive."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        old = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, self._by_column, self.dtype = read_header(stream)
        self._stream, self._origin = stream, stream.tell()
        if self.dtype.hasobject:
            raise InputError(
                f"{name} holds pickled objects, which dshift never loads. Save it as numbers or with astype(str)."
            )

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        width = math.prod(self.shape[1:])
        if self._by_column and width > 1:
            return np.column_stack([self._items(i * self.shape[0] + start, stop - start) for i in range(width)])
        return self._items(start * width, (stop - start) * width).reshape(stop - start, *self.shape[1:])

    def _items(self, first: int, count: int) -> Array:
        self._stream.seek(self._origin + first * self.dtype.itemsize)
        items = np.frombuffer(self._stream.read(count * self.dtype.itemsize), self.dtype, count)
        return items.astype(self.dtype.newbyteorder("="), copy=False)


@contextlib.contextmanager
def open_numpy(location: Location) -> Iterator[Arrays]:
    try:
        with location.open() as stream:
            if location.name.lower().endswith(".npy"):
                yield Arrays(NpyReader(stream, str(location)))
                return
            with zipfile.ZipFile(stream) as archive:
                members = {
                    n.removesuffix(".npy"): NpyReader(archive.open(n), f"{n} in {location}") for n in archive.namelist()
                }
                yield grouped(members, str(location))
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{location} is not a readable NumPy file ({error}). Save it again.") from error
