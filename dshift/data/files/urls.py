"""Parsing an address that a user typed into its public form and its credentials.

The credentials are a URL's user and password, its query and, on the web, its fragment. People seldom percent-encode
them, so they may hold any of the characters at which `urllib.parse` would split. Text that is no URL may have
credentials too: libpq's `host=db password=…`, or a URL that has lost its scheme.

Only the public form is ever shown, stored or hashed. A token that is a level of the path cannot be told from a name.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote, unquote

from dshift.errors import InputError

# All that precedes a URL's user or host: a prefix such as "delta:", the outer links of an fsspec chain, and the scheme.
URL_START = re.compile(r"(?:[^?@]*?://[^:?@]*::(?=\w+(?:://|::)))*[^?@]*?(?P<scheme>[a-z]\w*)(?:\+\w+)?://", re.I)
# The same where a slash is missing, as `pathlib` leaves a URL; or where the scheme is, before a password and a host.
BROKEN_URL_START = re.compile(
    r"(?:(?:delta|iceberg|costs):)?+(?:[a-z][\w+]+:/|https?//|(?=[a-z][^/:]*:.+@[\w-]+(?:[.:]\w|/.*#)))", re.I | re.S
)
HOST = r"(?:[\w.-]+|\[[\w:.%]+\])"
HOST_AND_PORT = re.compile(rf"{HOST}(?::\d*)?")
# A host that is unlikely to be a user's name or the middle of a password.
QUALIFIED_HOST = re.compile(r"(?:localhost|[\w-]+(?:\.[\w-]+)+|\[.+\])(?::\d*)?")
HOST_AFTER_AT_SIGN = re.compile(rf"@{HOST}(?:(?P<port>:\d+)(?=[/?#]|$)|(?=[/#]))")
QUERY_START = r"\?[\w.-]+="
# A password among the keywords of a connection string, as libpq, ODBC and JDBC write one.
PASSWORD_KEYWORD = re.compile(r"(?:^|\s+(?:ssl)?|;\s*\w*)(?:password|pwd)\s*=", re.I)

WEB_SCHEMES = ("http", "https", "ws", "wss")
FILE_SCHEMES = ("file", "sqlite", "duckdb")  # what follows them is a local path
CONTAINER_SCHEMES = ("abfs", "abfss", "wasb", "wasbs")  # before their "@" stands a container, and no user
PASSWORDLESS_SCHEMES = ("hdfs", "viewfs")

LIBPQ_PUBLIC_KEYWORD = (
    r"user|passfile|host|hostaddr|port|dbname|options|service|replication|(?:fallback_)?application_name|require\w+|"
    r"channel_binding|connect_timeout|client_encoding|tcp_user_timeout|target_session_attrs|load_balance_hosts|"
    r"keepalives\w*|ssl(?!password)\w+|gss\w+|krb\w+|m(?:in|ax)_protocol_version|oauth_(?:issuer|client_id|scope)"
)
LIBPQ_PARAMETER = rf"(?:{LIBPQ_PUBLIC_KEYWORD}|(?:ssl)?password|oauth_client_secret|scram_\w+_key)="
# A user and the start of a password: a colon that no port follows, with no "@" after it.
ENDS_IN_PASSWORD = re.compile(r"[^/@\[]*:\d*[^/@\d?][^@]*")
# A table's name, which has no "@", and the values of a partition, which may.
TABLE_AND_PARTITION = re.compile(r"[^@]*?(?:/[^/=]+=[^/]*)*/?")


@dataclass(frozen=True)
class Credentials:
    """The secret parts of an address. They are left out of its `repr`, and so out of that of whatever holds it.

    Attributes:
        userinfo: The user and the password, without the "@".
        query: All that is secret after the path, with the character that starts it.
    """

    userinfo: str = field(default="", repr=False)
    query: str = field(default="", repr=False)

    def __bool__(self) -> bool:
        """Return whether there are any."""
        return bool(self.userinfo or self.query)

    def added_to(self, url: str) -> str:
        """Return a public URL with these credentials, for the library that connects and for nothing else."""
        start = URL_START.match(url)
        if start and self.userinfo:
            url = f"{start[0]}{self.userinfo}@{url[start.end() :]}"
        return url + self.query


NO_CREDENTIALS = Credentials()


class Address(NamedTuple):
    """An address in two parts.

    Attributes:
        public: The address without its credentials.
        credentials: What was taken out of it.
        is_ambiguous: Whether an "@" that was taken for the end of a password may as well be a part of the path.
    """

    public: str
    credentials: Credentials = NO_CREDENTIALS
    is_ambiguous: bool = False


def parse_address(text: str) -> Address:
    """Split any address into its public form and its credentials. An ordinary local path has none.

    Example:
        >>> address = parse_address("https://ann:a/b@example.com/new orders.csv?sig=1")
        >>> address.public
        'https://example.com/new orders.csv'
        >>> address.credentials.added_to(address.public)
        'https://ann:a%2Fb@example.com/new orders.csv?sig=1'
    """
    keyword = PASSWORD_KEYWORD.search(text)
    head = text[: keyword.start()] if keyword else text
    keywords = text[len(head) :]

    start = URL_START.match(head)
    scheme = start["scheme"].lower() if start else ""
    if start and scheme in ("postgres", "postgresql") and not keywords:
        return _parse_postgresql(head[: start.start("scheme")], head[start.end() :])
    start = start or BROKEN_URL_START.match(head)
    prefix = start[0] if start else ""
    rest = head.removeprefix(prefix)

    at_sign, is_ambiguous = _find_end_of_userinfo(rest, scheme) if start else (-1, False)
    userinfo = _escape_userinfo(rest[: max(at_sign, 0)], scheme)
    host_and_path = rest[at_sign + 1 :]
    if scheme in WEB_SCHEMES:
        query_start = "[?#]"
    elif scheme and scheme not in FILE_SCHEMES:
        query_start = r"\?"
    else:  # a file's name may well have a question mark
        query_start = QUERY_START
    public, *_ = re.split(query_start, host_and_path, maxsplit=1)
    query = host_and_path.removeprefix(public) + keywords
    return Address(prefix + public, Credentials(userinfo, query), is_ambiguous)


def require_usable(address: Address) -> None:
    """Raise an `InputError` if an address has credentials but is no URL, or if it can be read in two ways."""
    if address.is_ambiguous:
        raise InputError(
            f"Cannot tell whether the address of {address.public} has a password before that host, or an @ in its "
            "path. Percent-encode them: / is %2F, ? is %3F, # is %23 and @ is %40."
        )
    if address.credentials and "://" not in address.public:
        raise InputError(
            f"The address {address.public!r}, which is shown without its credentials, is no file and no URL. Write a "
            "URL, such as https://host/orders.csv or postgresql://user@host/shop#orders."
        )


def _find_end_of_userinfo(rest: str, scheme: str) -> tuple[int, bool]:
    """Return the index of the "@" before the host, or -1, and whether that is a guess. `rest` follows the scheme.

    By RFC 3986 it is the last "@" before any "/", "?" or "#". A later one is taken if a password may hold those.
    """
    authority, *_ = re.split("[/?#]", rest, maxsplit=1)
    standard = authority.rfind("@")
    if ":" not in authority or scheme in PASSWORDLESS_SCHEMES:
        return (-1 if scheme in CONTAINER_SCHEMES else standard), False

    host = authority[standard + 1 :]
    before_query = rest[: _find_query(rest)]
    later_hosts = list(HOST_AFTER_AT_SIGN.finditer(before_query, len(authority)))
    if not HOST_AND_PORT.fullmatch(host):
        return (later_hosts[-1].start() if later_hosts else before_query.rfind("@")), False
    if QUALIFIED_HOST.fullmatch(host):
        later_hosts = [later for later in later_hosts if later["port"]]
    return (later_hosts[-1].start(), True) if later_hosts else (standard, False)


def _find_query(rest: str) -> int:
    """Return the index of the first "?name=" that follows a host and a path, or else the length of the text."""
    match = re.match(rf"(?:.*?@)??{HOST}(?::\d*)?/[^?]*(?={QUERY_START})", rest, re.S)
    return match.end() if match else len(rest)


def _escape_userinfo(userinfo: str, scheme: str) -> str:
    """Percent-encode a user and a password, so that no library misreads them and quotes the pieces in its error."""
    if scheme not in WEB_SCHEMES:  # fsspec does not decode these, so only what could not work as it is may change
        return re.sub("[/?#]", lambda delimiter: quote(delimiter[0], safe=""), userinfo)
    return ":".join(quote(part, safe="%") for part in userinfo.split(":", 1))


def _parse_postgresql(prefix: str, rest: str) -> Address:
    """Parse the address of a PostgreSQL table, given what precedes its scheme and what follows it.

    The public form keeps the user, libpq's other settings and the table, so that PGPASSWORD can open it again.
    The credentials are a query of the password and of any parameter that is not known to be harmless.
    """
    url, separator, table = rest.rpartition("#")
    if not separator or ENDS_IN_PASSWORD.fullmatch(url) or not TABLE_AND_PARTITION.fullmatch(table):
        url = rest  # it names no table, and any "#" is a part of its password
        separator = table = ""

    settings = re.match(rf"(?:.*?@)??[\w.%\[\]-]*(?::\d*)?(?:/[^?]*)?(?=\?{LIBPQ_PARAMETER})", url, re.S)
    query_start = min(settings.end() if settings else len(url), _find_query(url))
    userinfo, at_sign, _ = url[:query_start].rpartition("@")
    if not at_sign and ENDS_IN_PASSWORD.fullmatch(url[:query_start]):  # the host was left out
        userinfo = url
    user, colon, password = userinfo.partition(":")
    server, _, query = url.removeprefix(userinfo + at_sign).partition("?")

    public_parameters, secret_parameters = _split_libpq_parameters(query)
    if colon:
        secret_parameters.insert(0, f"password={escape(password)}")
    public = f"{prefix}postgresql://{user}{at_sign}{server}{_as_query(public_parameters)}{separator}{table}"
    return Address(public, Credentials(query=_as_query(secret_parameters)))


def _split_libpq_parameters(query: str) -> tuple[list[str], list[str]]:
    """Return a query's harmless parameters and its secret ones. A secret may hold an "&" that starts no parameter."""
    public = []
    secret = []
    while query:
        is_public = re.match(rf"(?:{LIBPQ_PUBLIC_KEYWORD})=", query)
        parameter, *_ = re.split("&" if is_public else f"&(?={LIBPQ_PARAMETER})", query, maxsplit=1)
        if is_public:
            public.append(parameter)
        else:
            name, equals_sign, value = parameter.partition("=")
            secret.append(name + equals_sign + escape(value))
        query = query[len(parameter) + 1 :]
    return public, secret


def _as_query(parameters: list[str]) -> str:
    """Return parameters as a query that starts with "?", or nothing if there are none."""
    return "?" + "&".join(parameters) if parameters else ""


def escape(text: str) -> str:
    """Percent-encode a part of a URL, which may be encoded already."""
    return quote(unquote(text), safe="")
