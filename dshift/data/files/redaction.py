"""Keeping credentials out of messages.

dshift's own messages name an address by its public form, which urls.py gives. A library's error may quote the whole
URL that the library was given, or one that dshift never saw, such as the target of a redirect or a catalog's own URL.
So such errors are redacted where they arise, before they can reach a log, a file or another machine.
"""

import contextlib
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from dshift.data.files.urls import NO_CREDENTIALS, Credentials, parse_address
from dshift.errors import DshiftError

HIDDEN = "***"
MIN_SECRET_LENGTH = 8  # a shorter value, such as "1", is hidden only together with what stands around it
QUOTED_URL = re.compile(r"\w+://[^\s'\"]+")


def redact_address(text: str) -> str:
    """Return the public form of any address that a user may type. An ordinary local path is returned as it is.

    Example:
        >>> redact_address("https://ann:a/b@example.com/new orders.csv?sig=1")
        'https://example.com/new orders.csv'
        >>> redact_address("host=db password=secret")
        'host=db'
    """
    return parse_address(text).public


def redact_message(message: str, credentials: Credentials = NO_CREDENTIALS) -> str:
    """Return a library's message without these credentials, however it encodes them, or those of any other URL.

    Example:
        >>> credentials = Credentials(query="?sig=it's mine")
        >>> redact_message("403, url='https://example.com/a.csv?sig=it%27s+mine'", credentials)
        "403, url='https://example.com/a.csv'"
    """
    for secret in _quotable_parts(credentials):
        message = re.sub(_in_any_encoding(secret), HIDDEN if secret[0] not in "?#" else "", message)
    return QUOTED_URL.sub(lambda url: redact_address(url[0]), message)


def _quotable_parts(credentials: Credentials) -> list[str]:
    """Return the parts of the credentials that a library may quote, longest first."""
    query, _, _ = credentials.query.partition("#")  # a client does not send the fragment
    parts = [credentials.query, query]
    if ":" in credentials.userinfo:
        parts.append(credentials.userinfo)
    parameters = query.removeprefix("?").split("&")
    values = [parameter.split("=", 1)[-1] for parameter in parameters]
    values.append(credentials.userinfo.split(":", 1)[-1])
    parts += [value for value in values if len(value) >= MIN_SECRET_LENGTH]
    return sorted({part for part in parts if len(part) > 1}, key=len, reverse=True)


def _in_any_encoding(secret: str) -> str:
    """Return a pattern for a secret, each of whose characters may be as it is, percent-encoded, or escaped by repr."""
    pattern = ""
    for character in unquote(secret, errors="surrogateescape"):
        percent_encoded = "".join(f"%(?:25)*{byte:02X}" for byte in character.encode(errors="surrogateescape"))
        spellings = [f"(?i:{percent_encoded})", re.escape(repr(character)[1:-1]), rf"\\?{re.escape(character)}"]
        if character in " +":
            spellings += ["[ +]", quote(" ")]
        pattern += f"(?>{'|'.join(spellings)})"  # atomic, or a near miss would take exponential time
    return pattern


@contextlib.contextmanager
def redacting_errors(credentials: Credentials = NO_CREDENTIALS) -> Iterator[None]:
    """Redact any error of dshift's that leaves a `with` block, and the library's errors that are chained to it.

    A traceback prints the whole chain, and a worker sends it to the driver. So a chain that may hold credentials is
    replaced by one `OSError`, which keeps what decides whether to try again.
    """
    try:
        yield
    except DshiftError as error:
        error.args = (redact_message(str(error), credentials),)
        messages = [str(cause) for cause in _causes(error)]
        if messages and (credentials or any(redact_message(message) != message for message in messages)):
            cause = next(_causes(error))
            error_class = PermissionError if isinstance(cause, PermissionError) else OSError
            redacted = error_class(f"{type(cause).__name__}: {redact_message(str(cause), credentials)}")
            redacted.errno = getattr(cause, "errno", None)
            error.__cause__ = redacted
            error.__context__ = None
        raise


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the errors that are chained to this one, nearest first."""
    seen = [error]
    while (cause := seen[-1].__cause__ or seen[-1].__context__) and cause not in seen:
        seen.append(cause)
        yield cause
