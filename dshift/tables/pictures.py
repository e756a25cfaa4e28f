"""Pictures: from a cell to its pixels, a folder of them as a table, and a fingerprint of those that a table names."""

import base64
import io
import posixpath
import re
import warnings
from collections.abc import Iterable
from functools import cache
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from dshift.errors import DamagedError, InputError
from dshift.files.location import Location, fingerprint_of_files
from dshift.tables.frames import FrameTable
from dshift.tables.table import Table

ENDING = re.compile(r"\.(jpe?g|png|gif|bmp|webp|tiff?)$", re.IGNORECASE)
SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|BM....\0\0\0\0|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF")
MOST_PIXELS = 2**27
SIDE = 512  # no encoder needs more pixels along the shorter side
FILE, IMAGE = "file", "image"
ROWS_AT_ONCE = 256  # a cell may hold a picture


def holds_pictures(cells: pa.Array) -> bool:
    """Whether most of the filled cells are pictures' bytes or paths."""

    def is_picture(cell: Any) -> bool:
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, str):
            return bool(ENDING.search(cell)) and "://" not in cell
        return isinstance(cell, bytes) and bool(SIGNATURE.match(cell))

    first = cells.drop_null()[:20].to_pylist()
    return sum(map(is_picture, first)) > len(first) / 2


def path_in(cell: Any) -> str | None:
    """None if the cell is blank, or holds the picture itself."""
    if isinstance(cell, dict):  # as Hugging Face stores a picture
        cell = cell.get("bytes") or cell.get("path")
    return cell.strip() or None if isinstance(cell, str) else None


def content_of(table: Table, cell: Any, only_within: bool = False) -> bytes | None:
    """None if the cell is blank, or names no file; or with `only_within`, one outside the table's folder."""
    if not (path := path_in(cell)):
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        return content or None if isinstance(content, bytes) else None
    for place in places_of(table, path):
        if only_within and not _is_within(table, place):
            continue
        try:
            return None if place.is_folder() else place.read()
        except DamagedError:
            continue
    return None


def _is_within(table: Table, place: Location) -> bool:
    folders = [origin if origin.is_folder() else origin.parent for origin in table.origins] or [Location.of(".")]
    real = PurePosixPath(posixpath.normpath(place.real.url))
    return any(real.is_relative_to(folder.real.url) for folder in folders)


def places_of(table: Table, path: str) -> list[Location]:
    """A relative path starts at the table's folder, or else at the working one. A URL is followed only within the
    storage that the table is in, so that no cell can send a worker elsewhere."""
    if "://" in path or "::" in path:
        storage = [location.url.split("/")[:3] for location in table.origins if not location.local]
        return [Location(path)] if "::" not in path and path.split("/")[:3] in storage else []
    beside = [] if path.startswith("/") else [location.sibling(path) for location in table.origins]
    return [*beside, Location.of(path)]


def decoded(content: bytes) -> Any:
    """Upright, in RGB, and on white where it was transparent. None if it cannot be read."""
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings(action="ignore"):
            picture: Any = Image.open(io.BytesIO(content), formats=FORMATS)
        if picture.width * picture.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        picture.draft(None, (SIDE, SIDE))
        picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith("I"):  # 16 bits, which converting would clip
            picture = picture.point(lambda level: level / 257).convert("L")
        if (excess := min(picture.size) // SIDE) > 1:
            picture = picture.convert("RGBA").reduce(excess)
        return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
    except Image.DecompressionBombError:
        raise InputError(f"a picture has over {MOST_PIXELS:,} pixels. Shrink it, or blank its cell.") from None
    except (OSError, SyntaxError, ValueError):
        return None


def thumbnail(content: bytes | None) -> str | None:
    """As a data URL."""
    if not content or (picture := decoded(content)) is None:
        return None
    picture.thumbnail((96, 96))
    picture.save(file := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def pictures_in(folder: Location) -> list[str]:
    """Their paths within it; none unless most of its files are pictures."""
    paths = [file.url[len(folder.url) + 1 :] for file in folder.files()]
    paths = [path for path in paths if not any(name.startswith(".") for name in path.split("/"))]
    pictures = [path for path in paths if ENDING.search(path)]
    return pictures if len(pictures) > len(paths) / 2 and not any(p.endswith(".parquet") for p in paths) else []


class PictureFolder(FrameTable):
    def __init__(self, folder: Location, paths: list[str], label: str) -> None:
        labels = pa.array([path.partition("/")[0] if "/" in path else None for path in paths], pa.string())
        places = [{"path": (folder / path).url} for path in paths]
        super().__init__({FILE: paths, IMAGE: places, label: labels}, str(folder))
        self.location, self.key, self.annotations = folder, FILE, frozenset({FILE})


def picture_marks(table: Table, columns: Iterable[str]) -> list[str]:
    """One for each of these columns that names files."""
    if isinstance(table, PictureFolder):  # its own fingerprint is of them
        return []
    listing, marks = cache(Location.listing), []
    for column in filter(None, map(table.find, columns)):
        files = dict[Location, dict[str, Any]]()
        for batch in table.batches(0, table.rows if table.seekable else 2**62, ROWS_AT_ONCE, [], [column]):
            paths = list(filter(None, map(path_in, batch.others[column].to_pylist())))
            if not paths and batch.others[column].null_count < len(batch) and not files:
                break  # it holds the pictures themselves
            for path in paths:
                found = ((place, listing(place.parent).get(place.name)) for place in places_of(table, path))
                files.update([(place, info) for place, info in found if info][:1])
        marks += [fingerprint_of_files(files, None)] if files else []
    return marks
