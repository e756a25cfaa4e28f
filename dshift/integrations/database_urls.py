"""Parsing the address of a database's table into what is needed to read it, and a name that holds no password.

An address is the database's URL, then "#" and the table, as in postgresql://user:password@host/shop#orders.
"""

import os
from typing import NamedTuple

from dshift.data.files import urls
from dshift.data.tables.addresses import DATABASE_URL
from dshift.errors import InputError

CONNECT_TIMEOUT = 30  # seconds

# The credentials that this process has been given, by their database. So it can open a recorded table again.
_known_credentials: dict[str, urls.Credentials] = {}


class TableAddress(NamedTuple):
    """The parts of the address of a database's table."""

    system: str  # "sqlite", "duckdb" or "postgresql"
    database: str  # the file, or the URL without its credentials
    table: str  # with any partition
    public_name: str  # the whole address, without its credentials
    credentials: urls.Credentials = urls.NO_CREDENTIALS


def parse_address(text: str) -> TableAddress:
    """Parse an address that starts with a database's scheme.

    Raises:
        InputError: If it names no table, or a file that does not exist.
    """
    address = urls.parse_address(text)
    scheme_match = DATABASE_URL.match(text)
    assert scheme_match
    scheme = scheme_match[1]
    is_file = scheme in ("sqlite", "duckdb")
    url, separator, table = (text if is_file else address.public).rpartition("#")
    if not separator or not table:
        raise InputError(f"Name the table after the database, as in {address.public}#orders.")

    if not is_file:
        if address.credentials:
            _known_credentials[url] = address.credentials
        credentials = _known_credentials.get(url, urls.NO_CREDENTIALS)
        return TableAddress("postgresql", url, table, address.public, credentials)
    file = os.path.abspath(os.path.expanduser(url[scheme_match.end() :].removeprefix("/")))
    if os.path.isfile(file):
        return TableAddress(scheme, file, table, f"{scheme}:///{file}#{table}")
    if address.credentials:
        raise InputError(f"The address of {address.public} takes no password and no query. Leave them out.")
    raise InputError(f"{file} does not exist. A relative path follows three slashes, and an absolute one four.")


def connection_url(address: TableAddress) -> str:
    """Return the URL by which libpq connects. It has the credentials, and must never be shown or stored."""
    server, _, settings = address.database.removeprefix("postgresql://").partition("?")
    user, at_sign, host = server.rpartition("@")
    parameters = [settings, address.credentials.query.removeprefix("?")]
    if "connect_timeout" not in settings:
        parameters.append(f"connect_timeout={CONNECT_TIMEOUT}")
    query = "&".join(filter(None, parameters))
    return f"postgresql://{urls.escape(user)}{at_sign}{host}?{query}"
