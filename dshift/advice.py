"""Rewording errors and warnings for the interface that the user called.

dshift has four interfaces: the command, the Python functions, the scikit-learn estimators and the job file. Every
message is written once, with the command's flags, as in "Give --target". On its way out, the outermost interface
rewords it: "Give `target`" from a function, "Give `X_target`" from an estimator, "Give `select.target`" from a job.
Users' own text, which messages quote, is never changed.
"""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from types import FrameType

from dshift.errors import DshiftError
from dshift.options import FLAGS, OUTPUT_OPTIONS

Wording = Callable[[str], str]  # from a message in the command's words to the same in an interface's

CSV_FLAGS = (
    "separator",
    "decimal",
    "thousands",
    "encoding",
    "header",
    "no-header",
    "skip-rows",
    "missing",
    "date-order",
)
CLUSTER_FLAGS = ("workers", "memory-limit", "scheduler")
OUTPUT_FLAGS = tuple(name.replace("_", "-") for name in OUTPUT_OPTIONS)
OTHER_FLAGS = (
    *("source", "target", "target-labeled", "label", "out", "overwrite", "realign", "history", "date", "exempt"),
    *("embedding", "discrete", "run", "key", "by", "rows", "metrics", "start", "period", "delay"),
)
_ANY_FLAG = "|".join((*FLAGS.values(), *CSV_FLAGS, *CLUSTER_FLAGS, *OUTPUT_FLAGS, *OTHER_FLAGS))
# Text as `repr` quotes it. An apostrophe follows a letter, and so opens nothing.
_QUOTED = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)"""
# The values with which a message may show a flag, as in "Use --rule auto".
_SHOWN_VALUES = {
    "rule": "auto|source-margin|contraction|target-risk",
    "engine": "auto|exact|pynndescent|faiss",
    "candidates": r"auto|[a-z]+:\w+(?:[:.,]\w+)*",
    "encoder": r"timm/\w+(?:\.\w+)*",
    "keep": r"\w+(?=\.$)",
    "encoding": "utf-16|cp1252",
    "date-order": "dmy|mdy|ymd",
    "separator": _QUOTED,
    "missing": _QUOTED,
}
_ANY_VALUE = "|".join(rf"(?<=--{flag} )(?:{values})(?![\w-])" for flag, values in _SHOWN_VALUES.items())
# A flag is a word of its own, and no part of a path. Quoted text and code match too, so that no flag is seen in them.
_FLAG_OR_QUOTATION = re.compile(
    rf"{_QUOTED}|(?P<code>`[^`]*`)|(?<![^ (])--(?P<flag>{_ANY_FLAG})(?![\w/-]|\.\w)(?: (?P<value>{_ANY_VALUE}))?"
)
_LIST_FLAGS = ("encoder", "keep", "missing")  # of those that are shown with a value
_PYTHON_CALLS = {
    **{f"`dshift {name}`": f"`dshift.{name}`" for name in ("select", "reweight", "score", "update", "compare")},
    "`dshift predict --review`": "`write_predictions(review=…)`",
    "`predict --review`": "`write_predictions(review=…)`",
}
_PYTHON_PHRASES = {
    " RUN is the folder that select wrote": " `run` is the folder that select wrote",
    "To name several columns, repeat the option.": "To name several columns, pass a list.",
}
_INTERNAL_FILES = (os.path.dirname(__file__) + os.sep, contextlib.__file__)

_outermost_wording: ContextVar[Wording | None] = ContextVar("wording", default=None)


@contextlib.contextmanager
def rewording(wording: Wording) -> Iterator[None]:
    """Reword the errors and warnings that are raised within, unless an outer interface will do so."""
    if _outermost_wording.get() is not None:
        yield
        return
    token = _outermost_wording.set(wording)
    try:
        yield
    except DshiftError as error:
        error.args = (wording(str(error)),)
        raise
    finally:
        _outermost_wording.reset(token)


def reworded(message: str) -> str:
    """Return the message in the words of the interface that the user called."""
    wording = _outermost_wording.get() or for_python
    return wording(message)


def warn(message: str) -> None:
    """Give a Python warning in the words of the user's interface, and attribute it to the user's own line."""
    frame: FrameType | None = sys._getframe()
    stacklevel = 1
    while frame is not None and frame.f_code.co_filename.startswith(_INTERNAL_FILES):
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(reworded(message), stacklevel=stacklevel)


def for_command(message: str) -> str:
    """Return the message as it is, since it is written for the command."""
    return message


def for_python(message: str) -> str:
    """Return the message with Python's keywords and functions in place of flags and commands."""

    def respell(match: re.Match[str]) -> str:
        if match["flag"]:
            return _as_argument(match["flag"], _keyword(match["flag"]), match["value"])
        return _PYTHON_CALLS.get(match["code"], match[0])

    for phrase, replacement in _PYTHON_PHRASES.items():
        message = message.replace(phrase, replacement)
    return _FLAG_OR_QUOTATION.sub(respell, message)


def for_estimator(parameters: Mapping[str, str]) -> Wording:
    """Return the wording of an estimator, which leaves out any sentence of advice about a flag that it lacks.

    Args:
        parameters: The estimator's name for each flag that it has.
    """

    def respell(match: re.Match[str]) -> str:
        flag = match["flag"]
        return _as_argument(flag, parameters.get(flag, _keyword(flag)), match["value"]) if flag else match[0]

    def can_be_followed(sentence: str) -> bool:
        return all(match["flag"] in parameters for match in _FLAG_OR_QUOTATION.finditer(sentence) if match["flag"])

    def wording(message: str) -> str:
        cause, *advice = re.split(r"(?<=[.?]) (?=[A-Z])", message)
        return _FLAG_OR_QUOTATION.sub(respell, " ".join([cause, *filter(can_be_followed, advice)]))

    return wording


def for_job(message: str) -> str:
    """Return the message with a job file's keys in place of flags."""
    return _with_job_keys(message, _job_key)


@contextlib.contextmanager
def in_section(section: str, keys: Collection[str]) -> Iterator[None]:
    """Reword the errors of one step of a job, in which an option that the step's section has is that section's."""

    def own_key(flag: str) -> str | None:
        return f"{section}.{_keyword(flag)}" if _keyword(flag) in keys else None

    try:
        yield
    except DshiftError as error:
        error.args = (_with_job_keys(str(error), own_key),)
        raise


def _keyword(flag: str) -> str:
    """Return the Python keyword of a flag."""
    return f"{flag}s" if flag in ("embedding", "encoder") else flag.replace("-", "_")


def _as_argument(flag: str, keyword: str, value: str | None) -> str:
    """Spell a flag as a Python argument, with the value that the message shows for it, if any."""
    if flag in ("header", "no-header"):
        return f"`csv={{'header': {flag == 'header'}}}`"
    if flag == "overwrite":
        return "`overwrite=True`"
    literal = value
    if value is not None and not value.startswith(("'", '"')):
        literal = repr(value)
    if literal is not None and flag in _LIST_FLAGS:
        literal = f"[{literal}]"
    if flag in CSV_FLAGS:
        return f"`csv={{'{keyword}': {literal or '…'}}}`"
    return f"`{keyword}={literal}`" if literal else f"`{keyword}`"


def _job_key(flag: str) -> str:
    """Return the key of a job file that stands for a flag."""
    if flag in ("header", "no-header"):
        return "csv.header = true" if flag == "header" else "csv.header = false"
    if flag in FLAGS.values() or flag.startswith(("source", "target")):
        return f"select.{_keyword(flag)}"
    if flag in CSV_FLAGS:
        return f"csv.{_keyword(flag)}"
    if flag in CLUSTER_FLAGS:
        return f"cluster.{_keyword(flag)}"
    return _keyword(flag)


def _with_job_keys(message: str, key_of: Callable[[str], str | None]) -> str:
    """Return the message with each flag replaced by its key, unless that is None."""

    def respell(match: re.Match[str]) -> str:
        key = match["flag"] and key_of(match["flag"])
        if not key:
            return match[0]
        return f"`{key}` {match['value']}" if match["value"] else f"`{key}`"

    return _FLAG_OR_QUOTATION.sub(respell, message)
