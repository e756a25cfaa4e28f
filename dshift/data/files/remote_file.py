"""A remote file as a stream whose failed reads can be made again."""

import io
from collections.abc import Callable
from typing import IO, Any


class RemoteFile(io.RawIOBase):
    """A remote file, each of whose reads starts from the same position however often it is attempted.

    Args:
        file: The file as fsspec opened it.
        request: Makes one read, and decides how its failures are retried and reported.
    """

    def __init__(self, file: IO[bytes], request: Callable[[Callable[[], bytes]], bytes]) -> None:
        self._file = file
        self._request = request

    def read(self, size: int | None = -1) -> bytes:
        """Read up to `size` bytes, starting again from the same position after a failure."""
        start = self._file.tell()

        def attempt() -> bytes:
            if self._file.tell() != start:  # the last attempt failed part way
                self._file.seek(start)
            return self._file.read(-1 if size is None else size)

        return self._request(attempt)

    def readinto(self, buffer: Any) -> int:
        """Fill a buffer by way of `read`, and return the number of bytes."""
        view = memoryview(buffer).cast("B")
        content = self.read(len(view))
        view[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = 0) -> int:
        """Move to a position in the file."""
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        """Return the position in the file."""
        return self._file.tell()

    def close(self) -> None:
        """Close the file."""
        self._file.close()
        super().close()

    def readable(self) -> bool:
        """Return True, since the file is open for reading."""
        return True

    def seekable(self) -> bool:
        """Return True, since any range can be fetched."""
        return True
