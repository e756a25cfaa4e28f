"""Predictions as a folder of Parquet files, whose names are in the order of the rows."""

import os
import re
import shutil
import stat
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from dshift.io.location import Location
from dshift.io.storage import overwriting

FORMAT = 1
RECORD, SUCCESS = "_dshift.json", "_SUCCESS"  # readers of Parquet pass over names that start so
PART = re.compile(r"part-\d{6}\.parquet")


def means_a_folder(out: Any) -> bool:
    """Whether this is what the user's own spelling of a path asks for."""
    location = Location.of(out)
    return not location.name.lower().endswith(".zarr") and (str(out).endswith("/") or location.is_folder())


def is_our_folder(folder: Location) -> bool:
    """Replacing it deletes it whole, so it must hold dshift's files and nothing else."""
    names = {child.name for child in folder.children()} - {".DS_Store"}
    return not names or (RECORD in names and all(name in (RECORD, SUCCESS) or PART.fullmatch(name) for name in names))


def origin_of_folder(folder: Location) -> dict[str, Any] | None:
    return (folder / RECORD).read_json()["origin"] if (folder / RECORD).exists() else None


def publish_parts(out: Location, parts: Sequence[Location], origin: dict[str, Any]) -> None:
    """A local folder appears in one step. An object store has no such step, so there SUCCESS is written last.

    The parts stay where they are too, for a job that is killed before it has tidied up.
    """
    first = out / "part-000000.parquet"
    copy = partial(_copy, stat.S_IMODE(os.stat(first.url).st_mode) if out.local and first.exists() else None)
    with overwriting.sealing(out), out.writing_folder(SUCCESS, RECORD) as folder:
        (folder / RECORD).write_json({"format": FORMAT, "origin": origin})
        with ThreadPoolExecutor(1 if out.local else 32) as pool:
            list(pool.map(copy, parts, (folder / f"part-{number:06}.parquet" for number in range(len(parts)))))
        (folder / SUCCESS).write(b"")


def _copy(mode: int | None, part: Location, place: Location) -> None:
    if not part.local:
        part.copy_to(place)
        return
    with place.failing_to("write"):
        try:
            os.link(part.url, place.url)
        except OSError:  # not every file system has links
            shutil.copyfile(part.url, place.url)
        if mode is not None:
            os.chmod(place.url, mode)
