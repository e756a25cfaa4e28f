"""Getting from a table's cell to the bytes of its picture, and fingerprinting the files that a table names.

A cell may hold the picture's bytes, or its path, or a dict with `bytes` and `path` as Hugging Face's datasets do.
"""

import contextlib
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dshift.data.files.location import Location, fingerprint_of_files
from dshift.data.files.urls import parse_address
from dshift.data.tables.arrow_types import is_text
from dshift.data.tables.parts import PICTURE_EXTENSION
from dshift.data.tables.table import Table
from dshift.errors import DamagedError

# The magic bytes that start a file of each format that pixels.py decodes.
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|BM....\0\0\0\0|RIFF....WEBP|II[*+]\0|MM\0[*+]|P[1-6]\s|....(ftypavif|jP  )", re.DOTALL
)
INSPECTED_CELLS = 20
FIRST_READ_BYTES = 2**20  # a longer file is read on only if it has a picture's signature
MAX_FILE_BYTES = 2**28
FOLDER_SEPARATOR = "/./"  # stands between a table's folder and a relative path that one of its cells held
ROWS_AT_ONCE = 256  # few, since a cell may hold a picture

FileInfo = dict[str, Any]  # what the storage's listing says of a file


def holds_pictures(cells: pa.Array) -> bool:
    """Return whether most of the first cells that are not null hold pictures' bytes or paths."""
    inspected = cells.drop_null()[:INSPECTED_CELLS].to_pylist()
    return sum(map(_is_picture, inspected)) > len(inspected) / 2


def _is_picture(cell: Any) -> bool:
    """Return whether a cell holds a picture's bytes, or a path with a picture's ending that is no URL."""
    value = _bytes_or_path(cell)
    if isinstance(value, str):
        return bool(PICTURE_EXTENSION.search(value)) and "://" not in value
    return isinstance(value, bytes) and bool(SIGNATURE.match(value))


def _bytes_or_path(cell: Any) -> Any:
    """Unwrap a cell that is a dict, as Hugging Face stores a picture. Any other cell is returned as it is."""
    if isinstance(cell, dict):
        return cell.get("bytes") or cell.get("path")
    return cell


def picture_path(cell: Any) -> str | None:
    """Return the path that a cell holds, or None if it is a missing value or holds the picture itself."""
    value = _bytes_or_path(cell)
    if not isinstance(value, str):
        return None
    return value.strip() or None


def read_picture(table: Table, cell: Any, only_within: bool = False) -> bytes | None:
    """Return the bytes of the picture that a cell holds or names.

    Args:
        table: The table that the cell is from, at whose folder a relative path starts.
        cell: The cell, as a Python value.
        only_within: Whether to pass over a file that is outside the table's folder.

    Returns:
        The bytes, or None if the cell is a missing value or names no file that can be read.
    """
    path = picture_path(cell)
    if not path:
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        return content if isinstance(content, bytes) and content else None
    for location in _possible_locations(table, path):
        if only_within and not _is_within_table_folder(table, location):
            continue
        try:
            return None if location.is_folder() else _read_picture_file(location)
        except DamagedError:  # it is not there
            continue
    return None


def _read_picture_file(file: Location) -> bytes | None:
    """Return a file's bytes, or None if it is plainly no picture, is too large, or is closed to this user."""
    ignored_errors = (PermissionError,) if file.is_local else ()
    with file.wrapping_errors("read"), contextlib.suppress(*ignored_errors), file.open() as stream:
        content = stream.read(FIRST_READ_BYTES)
        if len(content) < FIRST_READ_BYTES:
            return content
        if SIGNATURE.match(content):
            content += stream.read(MAX_FILE_BYTES)
            if len(content) <= MAX_FILE_BYTES:
                return content
    return None


def anchor_relative_paths(table: Table, cells: pa.Array) -> pa.Array:
    """Put the table's folder before each relative path, if the cells are paths of pictures.

    They then still lead to the same files once the rows of other tables are stacked on them.
    """
    if not (is_text(cells.type) and len(table.origins) == 1 and holds_pictures(cells)):
        return cells
    relative_path = r"^\s*([^/\s][^:]*)$"
    escaped_folder = table.origins[0].parent.url.replace("\\", r"\\")
    return pc.replace_substring_regex(cells, relative_path, escaped_folder + FOLDER_SEPARATOR + r"\1")


def _is_within_table_folder(table: Table, file: Location) -> bool:
    """Return whether a file, with links resolved, is in the table's folder. A table in memory has the working one."""
    folders = [origin if origin.is_folder() else origin.parent for origin in table.origins] or [Location.of(".")]
    real_path = PurePosixPath(posixpath.normpath(file.resolved.url))
    return any(real_path.is_relative_to(folder.resolved.url) for folder in folders)


def _possible_locations(table: Table, path: str) -> list[Location]:
    """Return the files that a cell's path may mean, in the order in which to try them.

    A relative path starts at the table's folder, or else at the working one. A URL is followed only within the
    storage that the table is in, so that no cell can send a worker elsewhere.
    """
    if FOLDER_SEPARATOR in path:
        folder, _, relative_path = path.partition(FOLDER_SEPARATOR)
        for origin in table.origins:
            if origin.parent.url == folder:
                return [origin.parent / relative_path, _local_file(relative_path)]
    if "::" in path:  # fsspec's chain of URLs
        return []
    if "://" in path:
        url, credentials, _ = parse_address(path)
        for origin in table.origins:
            if not origin.is_local and _scheme_and_host(origin.url) == _scheme_and_host(url):
                return [Location(url, credentials=credentials) if credentials else origin.with_url(url)]
        return []
    if path.startswith("/"):
        return [_local_file(path)]
    beside_table = [origin.sibling(path) for origin in table.origins]
    return [*beside_table, _local_file(path)]


def _local_file(path: str) -> Location:
    """Return the local file that a cell names. Unlike an address that a user typed, no odd cell is refused."""
    return Location(os.path.abspath(os.path.expanduser(path)))


def _scheme_and_host(url: str) -> list[str]:
    """Return the parts of a URL that come before its path."""
    return url.split("/")[:3]


def picture_fingerprints(table: Table, columns: Iterable[str]) -> list[str]:
    """Return a fingerprint of the named files for each of these columns that names any.

    A table's own fingerprint covers only the paths, and would not show that a picture has been replaced.
    """
    if table.fingerprint_covers_pictures:
        return []
    list_folder = cache(Location.file_infos)
    fingerprints = []
    for column in filter(None, map(table.find, columns)):
        files = _named_files(table, column, list_folder)
        if files:
            fingerprints.append(fingerprint_of_files(files, None))
    return fingerprints


def _named_files(
    table: Table, column: str, list_folder: Callable[[Location], Mapping[str, FileInfo]]
) -> dict[Location, FileInfo]:
    """Return the existing files that a column's cells name, each with its entry in its folder's listing."""
    files: dict[Location, FileInfo] = {}
    stop = table.rows if table.seekable else 2**62  # the count of rows is otherwise an estimate
    for batch in table.batches(0, stop, ROWS_AT_ONCE, [], [column]):
        cells = batch.others[column]
        paths = [path for path in map(picture_path, cells.to_pylist()) if path]
        if not paths and cells.null_count < len(batch) and not files:
            break  # the column holds the pictures themselves
        for path in paths:
            for location in _possible_locations(table, path):
                info = list_folder(location.parent).get(location.name)
                if info:
                    files[location] = info
                    break
    return files
