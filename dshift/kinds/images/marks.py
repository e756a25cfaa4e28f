"""A fingerprint of the pictures that a table only names. They decide a result as much as its cells do."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from dshift.io.location import Location, fingerprint_of_files
from dshift.io.table import Table
from dshift.kinds.images.folder import PictureFolder
from dshift.kinds.images.pictures import path_in, places_of

ROWS_AT_ONCE = 256  # a cell may hold a picture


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
