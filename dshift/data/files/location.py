"""`Location`, the one way to reach a file or a folder, whether on a local disk or at an fsspec URL such as s3://.

It adds three guarantees to fsspec:

- Writes are atomic. Content goes to a temporary file, which takes the real name only once it is complete.
- A remote request that fails is tried again, and a failing service is never taken for a missing or damaged file.
- An error of the storage becomes a `StorageError` that names the location, without its credentials.
"""

import contextlib
import errno
import hashlib
import json
import logging
import os
import re
import shutil
import stat
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import fsspec

from dshift.data.files.redaction import redacting_errors
from dshift.data.files.remote_file import RemoteFile
from dshift.data.files.urls import NO_CREDENTIALS, Credentials, parse_address, require_usable
from dshift.errors import ChangedError, DamagedError, DshiftError, InputError, StorageError

T = TypeVar("T")
RETRY_PAUSES = (0.5, 2.0, 5.0)  # the seconds to wait before each retry
PERMANENT_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST)
MAX_HASHED_BYTES = 2**30  # local files that are larger in all are fingerprinted by their sizes and times
READ_AHEAD_BYTES = 2**22
OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "adl")  # by their URLs' schemes
# The files that hold no data: those being written, and what desktops leave in a folder that they show.
IGNORED_FILES = re.compile(r"\.(tmp|partial)$|/(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini)$")
# The entries of fsspec's information about a file that a write may change. Each file system has some of them.
CHANGE_INDICATORS = ("size", "mtime", "created", "ino", "ETag", "etag", "generation")
request_counter = threading.local()  # its `count` is the number of reads and writes that this thread has begun


def with_retries(call: Callable[[], T]) -> T:
    """Call a function, and call it again after growing pauses while it raises a `StorageError` that may be transient.

    Damage, a changed input, a denied permission and a full disk are not transient, and are raised at once.
    """
    for pause in RETRY_PAUSES:
        try:
            return call()
        except (DamagedError, ChangedError):
            raise
        except StorageError as error:
            cause = error.__cause__
            if isinstance(cause, PermissionError) or getattr(cause, "errno", None) in PERMANENT_ERRNOS:
                raise
            logging.getLogger("dshift").warning("%s. Trying again.", str(error).rstrip("."))
            time.sleep(pause)
    return call()


def _indicates_damage(error: Exception) -> bool:
    """Return whether an error in reading means a missing or undecodable file, and not a failing service."""
    # fsspec reports any failure of a web server as a missing file. The statuses from 429 up are the service's.
    if isinstance(error, FileNotFoundError) and getattr(error.__cause__, "status", 404) < 429:
        return True
    mentions_decoding = re.search("checksum|corrupt|magic bytes|thrift|file size is", str(error), re.IGNORECASE)
    is_from_reader = type(error).__name__ in ("OSError", "ArrowInvalid", "ValueError")
    return bool(mentions_decoding) and is_from_reader and not getattr(error, "errno", 0)


@dataclass(frozen=True)
class Location:
    """The address of a file or a folder, which need not exist.

    It is used much as a `pathlib.Path` is: `folder / "name"` is a child. It is plain data, so it can be hashed and
    sent to a worker. Build one from the user's input with `Location.of`.

    Attributes:
        url: An absolute local path, or an fsspec URL without its credentials. It may be shown and stored.
        credentials: Those of the URL. `Location.of(location.url)` has lost them, so pass on the location itself.
    """

    url: str
    credentials: Credentials = field(default=NO_CREDENTIALS, kw_only=True, repr=False)

    @classmethod
    def of(cls, path: "str | os.PathLike[str] | Location") -> "Location":
        """Return the location of a path or a URL. A local path is made absolute, since workers may run elsewhere."""
        if isinstance(path, Location):
            return path
        text = os.fspath(path).removeprefix("file://")
        local_path = os.path.abspath(os.path.expanduser(text))
        if "://" not in text and os.path.lexists(local_path):  # however much its name is like a URL's
            return cls(local_path)
        address = parse_address(text)
        require_usable(address)
        if "://" not in text:
            return cls(local_path)
        url = address.public if address.credentials.query else address.public.rstrip("/")
        return cls(url, credentials=address.credentials)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return self.with_url(f"{self.url}/{name}")

    # The address itself.

    def with_url(self, url: str) -> "Location":
        """Return another location in the same storage. It has the same password, but a query belongs to one file."""
        return Location(url, credentials=Credentials(self.credentials.userinfo))

    @property
    def secret_url(self) -> str:
        """The URL with its credentials. It is for opening the file, and must never be shown or stored."""
        return self.credentials.added_to(self.url) if self.credentials else self.url

    @property
    def name(self) -> str:
        """The last component of the path."""
        return self.url.rpartition("/")[2]

    def sibling(self, name: str) -> "Location":
        """Return the location of this name in the same folder."""
        return self.with_url(f"{self.url.rpartition('/')[0]}/{name}")

    @property
    def parent(self) -> "Location":
        """The folder that holds it."""
        return self.with_url(self.url.rpartition("/")[0] or "/")

    @property
    def resolved(self) -> "Location":
        """The same location with its symbolic links resolved."""
        return Location(os.path.realpath(self.url)) if self.is_local else self

    @property
    def is_local(self) -> bool:
        """Whether it is a path in this machine's file system, and not a URL."""
        return "://" not in self.url

    @property
    def is_web(self) -> bool:
        """Whether it is on a plain web server."""
        return self.url.startswith(("http://", "https://"))

    @property
    def in_memory(self) -> bool:
        """Whether it is in fsspec's in-memory file system, which only this process can see."""
        return self.url.startswith("memory://")

    @property
    def _is_in_object_store(self) -> bool:
        """Whether it is in S3 or the like, where an upload appears all at once."""
        return self.url.partition("://")[0] in OBJECT_STORES

    @property
    def storage_options(self) -> dict[str, Any]:
        """The options with which fsspec must open its file system."""
        # A cached listing would hide what other workers have written.
        return {"use_listings_cache": False} if self._is_in_object_store else {}

    @property
    def fs(self) -> Any:
        """Its fsspec file system."""
        url = self.url if self.is_web else self.secret_url  # fsspec would take a "::" in a query for a chain of URLs
        with redacting_errors(self.credentials):
            try:
                return fsspec.core.url_to_fs(url, **self.storage_options)[0]
            except (ImportError, ValueError) as error:
                raise InputError(f"Cannot open {self}: {error}. For s3://, install dshift's `s3` extra.") from error

    @property
    def path(self) -> str:
        """Its path as its file system spells it, such as `bucket/key`."""
        return fsspec.core.url_to_fs(self.secret_url, **self.storage_options)[1]

    # Errors and retries.

    @contextlib.contextmanager
    def wrapping_errors(self, action: str) -> Iterator[None]:
        """Turn any error in a `with` block into a `StorageError` that says "Cannot ACTION LOCATION: …".

        An error of dshift's own passes unchanged. The block counts as one request to storage.

        Args:
            action: A verb, such as "read" or "write". For "read", a missing or corrupt file gives a `DamagedError`.
        """
        request_counter.count = getattr(request_counter, "count", 0) + 1
        with redacting_errors(self.credentials):
            try:
                yield
            except DshiftError:
                raise
            except Exception as error:
                error_class = DamagedError if action == "read" and _indicates_damage(error) else StorageError
                advice = ""
                if isinstance(error, PermissionError) and not self.is_local:
                    advice = ". The credentials must allow reading, writing and listing, as S3's ListBucket does."
                raise error_class(f"Cannot {action} {self}: {error}{advice}") from error

    def _request(self, action: str, call: Callable[[], T]) -> T:
        """Make one request to the storage, wrapping its errors. A remote one is tried again if it fails."""

        def attempt() -> T:
            with self.wrapping_errors(action):
                return call()

        return attempt() if self.is_local else with_retries(attempt)

    def _request_if_present(self, action: str, call: Callable[[], T]) -> T | None:
        """Make a request as `_request` does, but return None if nothing is at this location."""

        def none_if_absent() -> T | None:
            try:
                return call()
            except (FileNotFoundError, NotADirectoryError) as error:
                if self.is_web and error.__cause__ and getattr(error.__cause__, "status", None) not in (404, 410):
                    raise error.__cause__ from None  # fsspec calls every failure of a web server a missing file
                return None

        return self._request(action, none_if_absent)

    # Reading.

    def exists(self) -> bool:
        """Return whether a file or a folder is here. A failing service raises an error."""
        return self._entry_type() is not None

    def is_folder(self) -> bool:
        """Return whether a folder is here. A failing service raises an error."""
        return self._entry_type() == "directory"

    def _entry_type(self) -> str | None:
        """Return fsspec's type of what is here, such as "file" or "directory", or None if nothing is."""
        # fsspec's own `exists` and `isdir` take a failing service for a missing file.
        return self._request_if_present("reach", lambda: self.fs.info(self.secret_url)["type"])

    def open(self, read_ahead: bool = True) -> IO[bytes]:
        """Open the file as a seekable stream of bytes.

        Args:
            read_ahead: Whether to fetch a remote file in large blocks. Turn it off for a reader, such as Parquet's,
                that asks for just the ranges that it needs.
        """
        if self.is_local:
            return self.fs.open(self.url, "rb")
        caching: dict[str, Any]
        if self.is_web:  # a web server may not answer for a range at all
            caching = {}
        elif read_ahead:  # s3fs would otherwise fetch 50 MiB at every miss
            caching = {"block_size": READ_AHEAD_BYTES}
        else:
            caching = {"cache_type": "none"}
        file = self._request("read", lambda: self.fs.open(self.secret_url, "rb", **caching))
        return cast(IO[bytes], RemoteFile(file, lambda read: with_retries(partial(self._read_open_file, read))))

    def _read_open_file(self, read: Callable[[], bytes]) -> bytes:
        """Read from an open remote file. Any failure is the service's, and no reader may take it for damage."""
        with redacting_errors(self.credentials):
            try:
                return read()
            except Exception as error:
                raise StorageError(f"Cannot read {self}: {error}") from error

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        """Return the file's bytes, or those in the range [start, stop)."""
        return self._request("read", lambda: self.fs.cat_file(self.secret_url, start=start, end=stop))

    def read_json(self) -> Any:
        """Parse the file as JSON, and raise a `DamagedError` if it is not."""
        try:
            return json.loads(self.read())
        except ValueError as error:
            raise DamagedError(f"{self} is corrupt ({error}). Restore it, or remove it and rerun.") from error

    # Listing.

    def names(self) -> list[str]:
        """Return the sorted names of the files and folders directly in this folder, or none if it does not exist."""
        if self.is_local:
            names = self._request_if_present("list", lambda: os.listdir(self.url)) or []
            return sorted(set(names) - {"lost+found"})
        paths = self._request_if_present("list", lambda: self.fs.ls(self.secret_url, detail=False)) or []
        # A cloud console makes an empty folder as a key with the folder's own name, which is no child.
        inside = {path.rstrip("/") for path in paths} - {self.path.rstrip("/")}
        return sorted(path.rpartition("/")[2] for path in inside)

    def children(self) -> list["Location"]:
        """Return the files and folders directly in this folder, sorted by name."""
        return [self / name for name in self.names()]

    def file_infos(self) -> dict[str, dict[str, Any]]:
        """Return fsspec's information, such as the size, about each file directly in this folder, by its name."""
        infos = self._request_if_present("list", lambda: self.fs.ls(self.secret_url, detail=True)) or []
        return {info["name"].rpartition("/")[2]: info for info in infos if info["type"] == "file"}

    def files(self) -> dict["Location", dict[str, Any]]:
        """Return this file, or every file below this folder in sorted order, with fsspec's information about each.

        Links to folders are followed. Temporary files, and a desktop's own files such as `.DS_Store`, are left out.
        """
        if not self.is_folder():
            return {self: self._request("reach", lambda: self.fs.info(self.secret_url))}
        infos = self._request("reach", lambda: self.fs.find(self.secret_url, detail=True))
        root = self.path
        files: dict[Location, dict[str, Any]] = {}
        for path in sorted(infos):
            if IGNORED_FILES.search(path) or path.endswith("/"):
                continue
            file = self / path[len(root) :].lstrip("/")
            if self.is_local and infos[path].get("islink") and os.path.isdir(path):
                is_loop = Path(path).parent.resolve().is_relative_to(Path(path).resolve())
                if not is_loop:
                    files |= file.files()
            else:
                files[file] = infos[path]
        return files

    # Writing.

    def write(self, *content: bytes) -> None:
        """Write these bytes in turn as the file's whole content, atomically."""
        if self.in_memory:
            self._request("write", lambda: self.fs.pipe_file(self.secret_url, b"".join(content)))
            return
        with self.atomic_write() as path, path.open("wb") as file:
            file.writelines(content)

    def write_json(self, value: Any) -> None:
        """Write a value as indented JSON, atomically. NaN and infinity are refused, since JSON has neither."""
        self.write(json.dumps(value, indent=2, allow_nan=False, ensure_ascii=False).encode() + b"\n")

    @contextlib.contextmanager
    def atomic_write(self) -> Iterator[Path]:
        """Yield a temporary local path to write, which becomes this file only if the `with` block raises nothing.

        A local file keeps the permissions of the one that it replaces, and missing folders are made.
        """
        destination = Path(self.resolved.url)
        folder = destination.parent if self.is_local else Path(tempfile.gettempdir())
        temporary = folder / f".{self.resolved.name}.{uuid.uuid4().hex}.tmp"
        with self.wrapping_errors("write"):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                temporary.touch(0o666 if self.is_local else 0o600)
                if self.is_local:
                    _copy_permissions(temporary, destination, stat.S_IRUSR | stat.S_IWUSR)
                yield temporary
                if self.is_local:
                    with temporary.open("rb+") as written:
                        os.fsync(written.fileno())
                    _copy_permissions(temporary, destination)
                    temporary.replace(destination)
                elif self._is_in_object_store or self.in_memory:
                    self._request("write", lambda: self.fs.put_file(str(temporary), self.secret_url))
                else:  # a remote file system shows a file while it is being written
                    self._request("write", lambda: self._upload_and_rename(temporary))
            finally:
                temporary.unlink(missing_ok=True)

    def _upload_and_rename(self, temporary: Path) -> None:
        """Upload a local file under its temporary name, and then rename it to this location."""
        uploaded = self.sibling(temporary.name)
        self.fs.makedirs(self.parent.path, exist_ok=True)
        self.fs.put_file(str(temporary), uploaded.path)
        self.fs.mv(uploaded.path, self.path)

    @contextlib.contextmanager
    def atomic_write_folder(self, completion_marker: str, ownership_marker: str) -> Iterator["Location"]:
        """Yield an empty folder to fill, which replaces this folder.

        A local folder is filled under a temporary name, and takes this location only if the `with` block raises
        nothing. Between the two renames that this needs there is no folder, but there is never half of one.

        A folder that cannot be renamed, such as a remote one or a mount point, is emptied and filled in place. Two
        files in it then tell a reader what state it is in.

        Args:
            completion_marker: The name of the file which says that the folder is complete. It is removed first.
            ownership_marker: The name of the file which says that dshift wrote the folder. It is kept.
        """
        destination = Path(self.resolved.url)
        is_immovable = destination.is_dir() and (destination.is_mount() or not os.access(destination.parent, os.W_OK))
        if not self.is_local or is_immovable:
            (self / completion_marker).remove()
            stale = [child for child in self.children() if child.name != ownership_marker]
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(Location.remove, stale))
            yield self
            return
        temporary = destination.with_name(f".{destination.name}.{uuid.uuid4().hex}.tmp")
        replaced = temporary.with_suffix(".old")
        with self.wrapping_errors("write"):
            try:
                temporary.mkdir(parents=True)
                _copy_permissions(temporary, destination, stat.S_IRWXU)
                yield Location(str(temporary))
                if destination.exists():
                    destination.rename(replaced)
                temporary.rename(destination)
            finally:
                for leftover in (temporary, replaced):
                    shutil.rmtree(leftover, ignore_errors=True)

    def copy_to(self, other: "Location") -> None:
        """Copy this file to another location in the same remote storage, by the storage's own means."""
        other._request("write", lambda: self.fs.cp_file(self.path, other.path))

    # Removing.

    def remove(self) -> None:
        """Remove this file or folder, and ignore any failure.

        Another copy of the job may be removing it too, and leftovers harm nothing.
        """
        with contextlib.suppress(StorageError), self.wrapping_errors("remove"):
            if self.is_local:
                self.fs.rm(self.url, recursive=True)
                return

            # Each file goes by its exact name, since a remote `rm` reads brackets and stars as a pattern.
            def remove_file(path: str) -> None:
                self._request("remove", partial(self.fs.rm_file, path))

            paths = self._request("list", lambda: self.fs.find(self.secret_url))
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(remove_file, paths))

    def temporary_files(self) -> list["Location"]:
        """Return the temporary files beside this local one, from writes of it that were killed or are under way."""
        if not self.is_local:
            return []
        folder = self.resolved.parent
        temporary_name = re.compile(rf"\.{re.escape(self.resolved.name)}\.[0-9a-f]{{32}}\.(tmp|old)")
        return [folder / name for name in folder.names() if temporary_name.fullmatch(name)]

    def remove_temporary_files(self) -> None:
        """Remove the temporary files that other writes of this local file have left beside it."""
        for temporary in self.temporary_files():
            temporary.remove()

    def remove_if_empty(self) -> None:
        """Remove this folder if it is local and holds nothing."""
        if self.is_local:
            with contextlib.suppress(OSError):
                os.rmdir(self.url)

    # Noticing changes.

    def file_states(self) -> list[object]:
        """Return the sizes, times and versions of its files, which any write would change. No content is read."""
        return [(file.url, *map(info.get, CHANGE_INDICATORS)) for file, info in self.files().items()]

    def fingerprint(self, ignore_ctime: bool = False) -> str:
        """Return a hash by which a later job can tell whether this file or folder is still the same.

        It hashes the content where that is quick to read, and otherwise the metadata that a change would alter.

        Args:
            ignore_ctime: Whether to leave out the inode's change time, so that a new mode or hard link is no change.
        """
        return fingerprint_of_files(self.files(), len(self.url), ignore_ctime)


def _copy_permissions(temporary: Path, replaced: Path, extra_mode: int = 0) -> None:
    """Give a temporary file the group and the mode of what it will replace, so that what was private stays so."""
    if replaced.exists():
        status = replaced.stat()
        with contextlib.suppress(PermissionError):  # this user may be no member of the group
            os.chown(temporary, -1, status.st_gid)
        with contextlib.suppress(PermissionError):  # a network share may have no modes
            temporary.chmod(stat.S_IMODE(status.st_mode) | extra_mode)


def fingerprint_of_files(
    files: Mapping[Location, dict[str, Any]], prefix_length: int | None, ignore_ctime: bool = False
) -> str:
    """Return one hash of several files: of their content if they are local and small, and else of their metadata.

    Args:
        files: The files with fsspec's information about each, as `Location.files` gives them.
        prefix_length: How many of the first characters of each URL to leave out, so that a folder can be moved. With
            None the names are left out altogether, and only the files' order counts.
        ignore_ctime: Whether to leave out the inode's change time, so that a new mode or hard link is no change.
    """
    digest = hashlib.sha256()
    are_small = sum(info["size"] for info in files.values()) <= MAX_HASHED_BYTES
    for file, info in files.items():
        version: object
        # For a web server's file with no ETag, fsspec's own key depends on the URL alone.
        if (are_small and file.is_local) or (file.is_web and not info.get("ETag")):
            with file.wrapping_errors("read"), file.open() as content:
                version = hashlib.file_digest(cast(Any, content), "sha256").hexdigest()
        elif file.is_local:
            status = os.stat(file.url)
            size_and_time = (status.st_size, status.st_mtime_ns)
            version = size_and_time if ignore_ctime else (*size_and_time, status.st_ctime_ns)
        else:
            tag = info.get("ETag") or file._request("reach", partial(file.fs.ukey, file.secret_url))
            version = (info["size"], tag)
        name = "" if prefix_length is None else file.url[prefix_length:]
        digest.update(repr((name, version)).encode())
    return digest.hexdigest()
