"""The one rule for what dshift may write over.

dshift replaces an output only if it wrote it, it is of the same kind, and nobody has changed it since. With
`overwrite`, it replaces its own output even if that has changed. It never writes to a location that is an input, lies
in one, holds one or links to one.

To know its own outputs, it leaves a *seal* on each: a record of the output's checksum. A table's seal is a hidden JSON
file beside it, and an HTML page's seal is a comment on its last line.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any, Literal

from dshift.data.files.location import Location
from dshift.errors import InputError, StorageError

SEAL_FORMAT = 1
PAGE_SEAL = re.compile(rb"<!-- dshift seal 1 (\w+) -->\n")
PageKind = Literal["run", "history", "diagnosis", "backtest"]
# The kind of a page, by how its title goes on. Any other title of dshift's is a run's.
PAGE_KINDS = {b"the latest batch": "history", b"diagnosis": "diagnosis", b"backtest": "backtest"}
TableKind = Literal["predictions", "labelled rows", "rows to label"]


def refuse_to_overwrite_inputs(out: Location, inputs: Iterable[Location], option: str = "--out") -> None:
    """Raise an `InputError` if writing to `out` would change any of the inputs. `option` is the flag that named it."""
    for table in inputs:
        if _overlaps(out, table):
            raise InputError(
                f"Writing {out} would change {table}, which is an input, or a table that the run was made from. "
                f"Choose another {option}."
            )


def _overlaps(out: Location, table: Location) -> bool:
    """Return whether either location is or lies in the other, directly or by way of symbolic links."""
    out_path = PurePosixPath(str(out.resolved))
    table_path = PurePosixPath(str(table.resolved))
    if out_path.is_relative_to(table_path) or table_path.is_relative_to(out_path):
        return True
    if not (out.is_local and table.is_local):
        return False
    if PurePosixPath(out.url).is_relative_to(table.url):  # by way of a link that leaves the table's folder
        return True
    if not (out.exists() and table.is_folder()):
        return False
    return any(out_path.is_relative_to(target) for target in _link_targets(table))


def _link_targets(folder: Location) -> Iterator[str]:
    """Yield the real path that each symbolic link below a local folder leads to."""
    for parent, folder_names, file_names in os.walk(folder.url):
        for name in (*folder_names, *file_names):
            path = os.path.join(parent, name)
            if os.path.islink(path):
                yield os.path.realpath(path)


def output_fingerprint(out: Location) -> str:
    """Return the fingerprint by which a seal, a receipt or a history recognises an output."""
    return out.resolved.fingerprint(ignore_ctime=True)


def output_fingerprints(out: Location) -> set[str]:
    """Return each fingerprint that an output may be recorded under: today's, and release 0.4's for a large one."""
    return {output_fingerprint(out), out.fingerprint()}


def has_fingerprint(out: Location, fingerprint: str | None) -> bool:
    """Return whether an output is still as it was when this fingerprint was recorded."""
    return fingerprint == output_fingerprint(out) or fingerprint in output_fingerprints(
        out
    )  # the first test usually saves a second read


def refuse_to_replace(
    out: Location, has_our_form: Callable[[Location], bool], overwrite: bool = False, kind: TableKind = "predictions"
) -> None:
    """Raise an `InputError` unless a table may be written to this location.

    Args:
        out: Where the table is to go. Anything that is absent or empty may be replaced.
        has_our_form: Says whether an output looks like one of dshift's. It decides for one that has no seal, because
            release 0.3 wrote it, or a job was killed before sealing it.
        overwrite: Whether to replace dshift's own output even if it has been changed since.
        kind: What the new table holds. It never replaces a sealed table of another kind.
    """
    if not out.exists() or not any(info["size"] for info in out.resolved.files().values()):
        return
    seal_file = _seal_file(out)
    seal = seal_file.read_json() if seal_file.exists() else None
    # If a job was killed while replacing the table, the seal may be stale. But a temporary file shows that the job did
    # not get as far as the rename, so that the sealed table still stands.
    if seal is None or (seal.get("replacing") and not out.temporary_files()):
        is_ours = has_our_form(out) or (seal and has_fingerprint(out, seal["output"]))
        if not is_ours:
            raise _foreign_output_error(out, "--out")
    elif seal["kind"] != kind:
        raise InputError(f"{out} holds {seal['kind']}, which this would replace. Move it, or choose another --out.")
    elif not overwrite and not has_fingerprint(out, seal["output"]):
        raise _changed_output_error(out, "--out")


@contextlib.contextmanager
def sealing(out: Location, kind: TableKind = "predictions", note: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Seal the table that a `with` block writes. If the block fails and leaves the old table, its seal is restored.

    The seal keeps any `note` about the table, for `sealed_note` to read.
    """
    seal_file = _seal_file(out)
    old_seal = seal_file.read_json() if seal_file.exists() and out.exists() else None
    if old_seal:
        old_state = out.file_states()
        seal_file.write_json(old_seal | {"replacing": True})
    else:
        seal_file.remove()
    try:
        yield
    except BaseException:
        with contextlib.suppress(StorageError):
            if old_seal and out.exists() and out.file_states() == old_state:
                seal_file.write_json(old_seal)
        raise
    seal = {"format": SEAL_FORMAT, "kind": kind, "output": output_fingerprint(out)}
    seal_file.write_json(seal | {"note": note} if note else seal)


def sealed_note(out: Location) -> dict[str, Any] | None:
    """Return the note in a table's seal, or None if it has none or the table has changed since it was sealed."""
    seal_file = _seal_file(out)
    if out.is_web or not seal_file.exists():
        return None
    seal = seal_file.read_json()
    return seal["note"] if "note" in seal and has_fingerprint(out, seal["output"]) else None


def _seal_file(out: Location) -> Location:
    """Return the hidden file that holds a table's seal."""
    return out.sibling(f".{out.name}.seal")


def write_sealed_page(file: Location, page: bytes) -> None:
    """Write an HTML page, with its seal as its last line."""
    file.write(page + b"<!-- dshift seal 1 %s -->\n" % _page_checksum(page))


def refuse_to_replace_page(file: Location, kind: PageKind, option: str, overwrite: bool = False) -> None:
    """Raise an `InputError` unless an HTML page may be written to this location.

    Args:
        file: Where the page is to go. An existing page's title says whether dshift wrote it, and of what kind it is.
        kind: What the new page is about. It never replaces a page of another kind.
        option: The flag that named the location, for the message.
        overwrite: Whether to replace dshift's own page even if it has been changed since.
    """
    if not file.exists():
        return
    page = b"" if file.is_folder() else file.read()
    title = re.search(rb"<title>dshift: (%s)?" % b"|".join(PAGE_KINDS), page)
    if not title:
        raise _foreign_output_error(file, option)
    existing = PAGE_KINDS.get(title[1], "run")
    if existing != kind:
        raise InputError(f"{file} is the page of a {existing}, which this would replace. Choose another {option}.")
    seal = PAGE_SEAL.search(page)
    if seal and not overwrite:
        unsealed_page = page.replace(seal[0], b"")
        if _page_checksum(unsealed_page) != seal[1]:
            raise _changed_output_error(file, option)


def _page_checksum(page: bytes) -> bytes:
    """Return the SHA-256 of a page that has no seal, in hexadecimal."""
    return hashlib.sha256(page).hexdigest().encode()


def _foreign_output_error(out: Location, option: str) -> InputError:
    """Return the error for replacing something that dshift did not write."""
    return InputError(f"{out} exists, and dshift did not write it. Move it, or choose another {option}.")


def _changed_output_error(out: Location, option: str) -> InputError:
    """Return the error for replacing an output that someone has edited."""
    return InputError(f"{out} has been changed since dshift wrote it. Move it, or choose another {option}.")
