"""Reading the rows of a table or a view from SQLite, DuckDB or PostgreSQL, as a stream of Arrow batches.

Nothing is ever written. No text of the user's gets into a query as SQL: a table or a column must be one that the
database itself lists, and a value is a quoted literal.

Each reader is a context manager that takes the same arguments: the file or URL of the database; the table; `where`,
the value that each of some columns must have; and `address`, by which messages call the table.
"""

import contextlib
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from dshift.data.tables.addresses import RowFilter
from dshift.errors import InputError, StorageError, require_extra, suggest_name

ROWS_AT_ONCE = 2**14
MAX_DECIMAL_PRECISION = 38  # of Arrow's decimal128
INTERVAL_AS_MICROSECONDS = "(extract(epoch from {}) * 1000000)::bigint"

# SQLite's storage classes, widest first.
SQLITE_TYPES = {"blob": pa.binary(), "text": pa.string(), "real": pa.float64(), "integer": pa.int64()}

# The types that PostgreSQL's driver reads as they are meant. Any other is asked for as text, unless it is converted.
POSTGRESQL_NATIVE_TYPES = re.compile(
    r"((small|big)int|integer|real|double precision|boolean)(\[\])?|text|bytea|time(\(\d\))? without.*"
)
POSTGRESQL_NUMERIC_ARRAY = re.compile(r"numeric|.*int(eger)?\[|real|double|boolean")  # how such a type starts
POSTGRESQL_CONVERSIONS = {  # by a pattern of the type. The first that matches is used
    r"numeric.*\[\]|vector.*": "{}::real[]",
    r"numeric.*": "{}::float8",
    "money": "{}::numeric::float8",
    "interval.*": INTERVAL_AS_MICROSECONDS,
    "date|timestamp.*": "CASE WHEN isfinite({0}) THEN {0} END",
}
POSTGRESQL_SETTINGS = {
    # With the first two, a table that has not changed comes in the same order.
    "synchronize_seqscans": "off",
    "max_parallel_workers_per_gather": "0",
    "TimeZone": "UTC",
    "standard_conforming_strings": "on",  # so that a backslash in a literal escapes nothing
    "transaction_read_only": "on",
}
POSTGRESQL_TABLES = """
    SELECT nspname::text, relname::text, pg_table_is_visible(c.oid)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'v', 'm', 'p', 'f') AND nspname !~ '^pg_|^information_schema$'"""
POSTGRESQL_COLUMNS = """
    SELECT attname::text,
        CASE typtype WHEN 'd' THEN format_type(typbasetype, typtypmod) ELSE format_type(atttypid, atttypmod) END
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
POSTGRESQL_PERMANENT_ERROR = re.compile("authentication|password|does not exist|permission denied|invalid")


class RowStream(NamedTuple):
    """A table's rows as they come from a database."""

    schema: pa.Schema  # the types that the columns are meant to have. The batches must still be cast to them
    batches: Iterable[pa.RecordBatch]


def _quote_identifier(name: str) -> str:
    """Return the name of a table or a column as SQL."""
    return '"' + name.replace('"', '""') + '"'


def _quote_literal(text: str) -> str:
    """Return text as an SQL string."""
    return "'" + text.replace("'", "''") + "'"


def _resolve_table(wanted: str, listed_tables: list[Any], address: str) -> str:
    """Return the qualified SQL name of the table that the user means, whose case may differ if that is unambiguous.

    Args:
        wanted: The user's name for it, with or without its schema.
        listed_tables: For each table that the database lists: its schema, its name, and whether the name is enough.
        address: What the message calls the table.
    """
    tables = {f"{schema}.{name}": (schema, name) for schema, name, _ in listed_tables}
    tables |= {name: (schema, name) for schema, name, is_visible in listed_tables if is_visible}
    if wanted in tables:
        matches = [wanted]
    else:
        matches = [name for name in tables if name.casefold() == wanted.replace('"', "").casefold()]
    if len(matches) != 1:
        raise InputError(f"{address} has no table or view {wanted!r}. {suggest_name(wanted, tables)}")
    return ".".join(map(_quote_identifier, tables[matches[0]]))


def _typed_condition(column: str, sql_type: str, literal: str) -> str:
    """Return the SQL that tests a column for a value. In a column of timestamps, a date stands for that whole day."""
    if sql_type.lower().startswith("timestamp"):
        return f"{column}::date = {literal}"
    return f"{column} = {literal}"


def _sqlite_condition(column: str, sql_type: str, literal: str) -> str:
    """Return the SQL that tests a column for a value in SQLite, whose cells need not be of their column's type."""
    if re.fullmatch(r"'\d{4}-\d\d-\d\d'", literal):
        return f"iif(typeof({column}) = 'text', date({column}), date({column}, 'unixepoch')) = {literal}"
    is_number = re.fullmatch(r"'-?(0|[1-9]\d*)(\.\d+)?'", literal)
    as_number = literal[1:-1] if is_number else literal
    return f"{column} IN ({literal}, {as_number})"


def _where_clause(
    where: RowFilter,
    sql_types: dict[str, str],
    address: str,
    condition: Callable[[str, str, str], str] = _typed_condition,
) -> str:
    """Return the WHERE clause, after a space, that keeps the rows with these values; or nothing if there are none.

    Each value is a quoted literal, which the database converts to its column's type.
    """
    conditions = []
    for name, value in where.items():
        if name not in sql_types:
            raise InputError(
                f"{address} has no column {name!r} to take a partition by. {suggest_name(name, sql_types)}"
            )
        conditions.append(condition(_quote_identifier(name), sql_types[name], _quote_literal(value)))
    return " WHERE " + " AND ".join(conditions) if conditions else ""


@contextlib.contextmanager
def read_sqlite(file: str, table: str, where: RowFilter, address: str) -> Iterator[RowStream]:
    """Stream a table of an SQLite file. Each column gets the widest type that any of its cells has."""
    try:
        with contextlib.closing(sqlite3.connect(Path(file).as_uri() + "?mode=ro", timeout=30, uri=True)) as connection:
            connection.execute("BEGIN")  # so that every query sees the same rows
            listed = connection.execute("SELECT 'main', name, 1 FROM sqlite_master WHERE type IN ('table', 'view')")
            qualified_name = _resolve_table(table, listed.fetchall(), address)
            described = connection.execute(f"PRAGMA table_xinfo({qualified_name.partition('.')[2]})")
            sql_types = {name: sql_type for _, name, sql_type, *_ in described}
            source = qualified_name + _where_clause(where, sql_types, address, _sqlite_condition)

            storage_classes = _widest_storage_classes(connection, source, list(sql_types))
            casts = []
            stored_fields = []
            intended_fields = []
            for name, storage_class in storage_classes.items():
                casts.append(f"CAST({_quote_identifier(name)} AS {storage_class})")
                is_boolean = storage_class == "integer" and "BOOL" in sql_types[name].upper()
                stored_fields.append((name, SQLITE_TYPES[storage_class]))
                intended_fields.append((name, pa.bool_() if is_boolean else SQLITE_TYPES[storage_class]))
            cursor = connection.execute(f"SELECT {', '.join(casts)} FROM {source}")
            yield RowStream(pa.schema(intended_fields), _sqlite_batches(cursor, pa.schema(stored_fields)))
    except sqlite3.Error as error:
        error_class = StorageError if "locked" in str(error) else InputError
        raise error_class(f"Cannot read {address}: {error}.") from error


def _widest_storage_classes(connection: sqlite3.Connection, source: str, columns: list[str]) -> dict[str, str]:
    """Return the widest storage class among each column's cells, which may hold anything whatever it declares."""
    aggregates = ", ".join(f"group_concat(DISTINCT typeof({_quote_identifier(name)}))" for name in columns)
    classes_by_column = connection.execute(f"SELECT {aggregates} FROM {source}").fetchone()
    widest = {}
    for name, classes in zip(columns, classes_by_column, strict=True):
        present = [storage_class for storage_class in SQLITE_TYPES if storage_class in (classes or "")]
        widest[name] = present[0] if present else "text"
    return widest


def _sqlite_batches(cursor: sqlite3.Cursor, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Yield a cursor's rows as Arrow batches. They are small, since the rows come as Python objects."""
    while rows := cursor.fetchmany(ROWS_AT_ONCE // 4):
        columns = list(zip(*rows, strict=True))
        yield pa.record_batch(columns, schema)


@contextlib.contextmanager
def read_duckdb(file: str, table: str, where: RowFilter, address: str) -> Iterator[RowStream]:
    """Stream a table of a DuckDB file."""
    require_extra("sql", "duckdb", address)
    import duckdb

    settings: dict[str, Any] = {"memory_limit": "512MB", "autoinstall_known_extensions": False}
    try:
        with duckdb.connect(config=settings) as connection:  # one of its own, whatever this process has open
            connection.execute("SET TimeZone = 'UTC'")
            alias = _quote_identifier(Path(file).stem)
            connection.execute(f"ATTACH {_quote_literal(file)} AS {alias} (READ_ONLY); USE {alias}")
            list_tables = "SELECT table_schema, table_name, table_schema = 'main' FROM information_schema.tables"
            qualified_name = _resolve_table(table, connection.execute(list_tables).fetchall(), address)
            described = connection.execute(f"DESCRIBE {qualified_name}").fetchall()
            sql_types = {name: sql_type for name, sql_type, *_ in described}
            source = qualified_name + _where_clause(where, sql_types, address)

            relation = connection.sql(f"SELECT {_select_list(sql_types, _duckdb_expression)} FROM {source}")
            yield _row_stream(relation.to_arrow_reader(ROWS_AT_ONCE), sql_types)
    except duckdb.Error as error:
        error_class = StorageError if "lock" in str(error) else InputError
        raise error_class(f"Cannot read {address}: {error}") from error


def _duckdb_expression(column: str, sql_type: str) -> str:
    """Return the SQL that reads a quoted column of DuckDB's. Only an interval needs converting."""
    return INTERVAL_AS_MICROSECONDS.format(column) if sql_type == "INTERVAL" else column


@contextlib.contextmanager
def read_postgresql(url: str, table: str, where: RowFilter, address: str) -> Iterator[RowStream]:
    """Stream a table of a PostgreSQL server through its ADBC driver, in a read-only transaction."""
    require_extra("sql", "adbc_driver_postgresql", address)
    from adbc_driver_postgresql import dbapi

    # Until the server has accepted the password, what was taken for the table may be the end of that password.
    subject, _, _ = address.rpartition("#")
    try:
        with dbapi.connect(url) as connection, connection.cursor() as cursor:
            subject = address
            for name, value in POSTGRESQL_SETTINGS.items():
                cursor.execute("SELECT set_config($1, $2, true)", (name, value))
                cursor.fetchall()
            cursor.execute(POSTGRESQL_TABLES)
            qualified_name = _resolve_table(table, cursor.fetchall(), address)
            cursor.execute(POSTGRESQL_COLUMNS, (qualified_name,))
            sql_types = dict(cursor.fetchall())
            source = qualified_name + _where_clause(where, sql_types, address)

            for name, sql_type in list(sql_types.items()):
                if sql_type == "numeric" and _holds_long_integers(cursor, source, name):
                    sql_types[name] = f"numeric({MAX_DECIMAL_PRECISION},0)"
            cursor.execute(f"SELECT {_select_list(sql_types, _postgresql_expression)} FROM {source}")
            yield _row_stream(cursor.fetch_record_batch(), sql_types)
    except StorageError:
        raise
    except (dbapi.Error, OSError) as error:
        error_class = InputError if POSTGRESQL_PERMANENT_ERROR.search(str(error)) else StorageError
        one_line = " ".join(str(error).split())
        raise error_class(f"Cannot read {subject}: {one_line}") from error


def _holds_long_integers(cursor: Any, source: str, name: str) -> bool:
    """Return whether a `numeric` column holds integers that are too long for a float, which would merge such keys."""
    column = _quote_identifier(name)
    cursor.execute(f"SELECT max(scale({column})) = 0 AND max(abs({column})) > 2^53 FROM {source}")
    return bool(cursor.fetchall()[0][0])


def _postgresql_expression(column: str, sql_type: str) -> str:
    """Return the SQL that reads a quoted column of PostgreSQL's, in a form that the driver converts faithfully."""
    intended_type = _intended_type(sql_type)
    if intended_type is not None and pa.types.is_decimal(intended_type):
        return f"nullif({column}, 'NaN')::text"
    is_array = sql_type.endswith("]")
    if is_array and not POSTGRESQL_NUMERIC_ARRAY.match(sql_type):
        return f"{column}::text"
    for pattern, template in POSTGRESQL_CONVERSIONS.items():
        if re.fullmatch(pattern, sql_type):
            return template.format(column)
    return column if POSTGRESQL_NATIVE_TYPES.fullmatch(sql_type) else f"{column}::text"


def _select_list(sql_types: dict[str, str], expression: Callable[[str, str], str]) -> str:
    """Return the list for a SELECT that reads each column by its `expression`, under the column's own name."""
    items = []
    for name, sql_type in sql_types.items():
        column = _quote_identifier(name)
        items.append(f"{expression(column, sql_type)} AS {column}")
    return ", ".join(items)


def _row_stream(reader: pa.RecordBatchReader, sql_types: dict[str, str]) -> RowStream:
    """Return a driver's batches, with the schema that they are to be cast to."""
    fields = [field.with_type(_intended_type(sql_types[field.name]) or field.type) for field in reader.schema]
    return RowStream(pa.schema(fields), reader)


def _intended_type(sql_type: str) -> pa.DataType | None:
    """Return the Arrow type of a decimal or an interval, which come as text or integers; and None for any other."""
    decimal = re.fullmatch(r"numeric\((\d+),(\d+)\)", sql_type)
    if decimal and int(decimal[1]) <= MAX_DECIMAL_PRECISION:
        return pa.decimal128(int(decimal[1]), int(decimal[2]))
    if sql_type.lower().startswith("interval") and not sql_type.endswith("]"):
        return pa.duration("us")
    return None
