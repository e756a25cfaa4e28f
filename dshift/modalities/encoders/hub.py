"""Finding an encoder's files: in a folder, in the local cache of the Hugging Face hub, or on the hub itself.

An encoder is always loaded at one revision, so that every worker and every later batch gets the same weights.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from dshift.data.files.location import Location
from dshift.data.files.redaction import redacting_errors
from dshift.errors import DshiftError, InputError, StorageError, UserCodeError

CONFIG_FILE = "config.json"
QUIET_ENVIRONMENT = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
}
ASSUMED_WEIGHT_BYTES = 2**29  # for a model that has not been downloaded yet
COMMIT_HASH_LENGTH = 40
TRANSIENT_ERRORS = ("ConnectionError", "TimeoutError", "TransportError", "Timeout")  # Python's and HTTP clients'
TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)  # and any error of the server's


class ModelFiles(NamedTuple):
    """Where the files of one revision of a pretrained model are."""

    name: str  # on the hub, or the absolute path of a folder
    revision: str  # a commit of the hub, or a hash of the folder
    folder: Path | None  # that holds them on this machine, if the hub is not to be asked

    def load_with(self, loader: Callable[..., Any], **options: Any) -> Any:
        """Call a library's loader, such as `from_pretrained`, on these files. No code among them is run."""
        revision = None if self.folder else self.revision
        return loader(str(self.folder or self.name), revision=revision, trust_remote_code=False, **options)

    def read_config(self) -> str:
        """Return the text of the model's config.json."""
        if self.folder:
            return (self.folder / CONFIG_FILE).read_text("utf-8")
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, CONFIG_FILE, revision=self.revision)).read_text("utf-8")


def resolve_name(name: str) -> str:
    """Return a hub's name as it is, and a folder as its absolute path, since a worker may work in another folder."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.absolute())
    if name.startswith((".", "/", "~")):
        raise InputError(f"--encoder {name} is no folder. Check the path.")
    return name


def local_files(name: str, revision: str | None = None) -> ModelFiles | None:
    """Return the model's files if this machine has any. They may be incomplete, if a download was cut short."""
    if Path(name).is_absolute():
        return _files_in_folder(name)
    folder = _cached_folder(name, revision)
    return ModelFiles(name, folder.name, folder) if folder else None


def _files_in_folder(path: str) -> ModelFiles:
    """Return the files of a model in the user's own folder, whose fingerprint serves as its revision."""
    return ModelFiles(path, Location(path).fingerprint()[:COMMIT_HASH_LENGTH], Path(path))


def _cached_folder(name: str, revision: str | None) -> Path | None:
    """Return the model's folder in the hub's local cache, which is named by its commit, or None if there is none."""
    _quieten_libraries()
    from huggingface_hub import try_to_load_from_cache

    file = try_to_load_from_cache(name, CONFIG_FILE, revision=revision)
    return Path(file).parent if isinstance(file, str) else None


def latest_files(name: str) -> ModelFiles:
    """Return the files of the model's latest revision, or of the latest downloaded while the hub cannot be asked."""
    if Path(name).is_absolute():
        return _files_in_folder(name)
    _quieten_libraries()
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        metadata = get_hf_file_metadata(hf_hub_url(name, CONFIG_FILE))
        hf_hub_download(name, CONFIG_FILE)  # only a download by name tells the cache which revision is the latest
        return ModelFiles(name, str(metadata.commit_hash), None)
    except Exception as error:
        hub_is_unreachable = constants.HF_HUB_OFFLINE or _is_transient(error)
        downloaded = local_files(name) if hub_is_unreachable else None
        if downloaded:
            return downloaded
        raise


def weight_bytes(name: str) -> int:
    """Return the size of the model's weights on this machine, or a typical size if it has none. No hub is asked."""
    with contextlib.suppress(ImportError, ValueError):
        folder = Path(name) if Path(name).is_absolute() else _cached_folder(name, None)
        if folder:
            for pattern in ("*.safetensors", "*.bin"):
                size = sum(file.stat().st_size for file in folder.glob(pattern))
                if size:
                    return size
    return ASSUMED_WEIGHT_BYTES


def _quieten_libraries() -> None:
    """Turn off the libraries' progress bars and chatter, which would break the log's lines."""
    for variable, value in QUIET_ENVIRONMENT.items():
        os.environ.setdefault(variable, value)


def _is_transient(error: BaseException | None) -> bool:
    """Return whether an error, or one of its causes, is a failure of the network that a later try may not meet."""
    while error and type(error).__name__ != "OfflineModeIsEnabled":
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        if status:
            return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in TRANSIENT_STATUSES
        if any(base.__name__ in TRANSIENT_ERRORS for base in type(error).__mro__):
            return True
        error = error.__cause__ or error.__context__
    return False


@contextlib.contextmanager
def loading_errors(name: str) -> Iterator[None]:
    """Turn whatever the libraries raise while they load an encoder into an error that says whether to try again."""
    _quieten_libraries()
    with redacting_errors():  # the hub redirects to signed URLs
        try:
            yield
        except DshiftError:
            raise
        except ImportError as error:
            raise UserCodeError(
                f"--encoder {name} needs the package {error.name or error}, here and on every worker. Install "
                "dshift's `text` extra for text, or its `image` extra for pictures."
            ) from error
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            cause = f"Cannot load --encoder {name} ({first_line})."
            offline = "On a worker with no network, download the model first, and name a folder that every worker sees."
            if _is_transient(error):
                raise StorageError(f"{cause} The hub does not answer: try again later. {offline}") from error
            raise UserCodeError(f"{cause} Check its spelling. {offline}") from error
