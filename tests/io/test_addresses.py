"""An address is split into a public form and credentials, whatever characters those hold."""

import pickle
from urllib.parse import parse_qs, quote, unquote, urlsplit

import numpy as np
import pytest

from dshift.data.files.location import Location
from dshift.data.files.redaction import redact_address, redact_message
from dshift.errors import InputError
from dshift.integrations import database_urls
from tests.leaks import Secrets

ORDINARY = [
    "has_password=true/a.csv",
    *("orders.csv", "/data/ann@corp.com/a.csv", "what?.csv", "a #1.csv", "lake/day=2030-01-31", "12:00@site/a.csv"),
    *("delta:/lake/ann@corp.com/t", "delta:lake/ann@corp.com/t", "iceberg:a.b.c/email=ann@corp.com/day=1", ""),
    *("s3://bucket/at=12:00/ann@corp.com/a#1.csv", "abfss://container@account.example/rows.parquet"),
    *("http://127.0.0.1:8000/ann@corp.com/a.csv", "http://minio:9000/a@b.csv", "https://example.com/@ann/a b.csv"),
    *("hdfs://master:8020/user/ann@corp/a.csv", "zip://a.csv::s3://bucket/a.zip", "tcp://[::1]:8786", "head:8786"),
    *("sqlite:///what?.db#orders", "postgresql://ann@db:5432/shop?sslmode=require#orders/email=ann@corp.com"),
    *("postgresql:///shop?host=/run/postgresql#orders", "postgresql://db/shop?user=ann@corp.com#orders"),
]
WITH_SECRETS = {
    "https://ann:{}@example.com/new orders.csv": "https://example.com/new orders.csv",
    "https://example.com:8443/it's new.csv?expires=1&sig={}": "https://example.com:8443/it's new.csv",
    "https://ann:{}@example.com:8443/a.csv?by=ann@corp.com/1&sig={}": "https://example.com:8443/a.csv",
    "https://example.com/a.csv#access_token={}": "https://example.com/a.csv",
    "HTTP://ann@corp.com:{}@127.0.0.1:1/a.csv": "HTTP://127.0.0.1:1/a.csv",
    "delta:s3://key:{}@bucket/t": "delta:s3://bucket/t",
    "abfss://container@account.example/t?sig={}": "abfss://container@account.example/t",
    "zip://a.csv::https://ann:{}@example.com/a.zip": "zip://a.csv::https://example.com/a.zip",
    "mysql+pymysql://ann:{}@db:3306/shop#orders": "mysql+pymysql://db:3306/shop#orders",
    "jdbc:sqlserver://db:1433;user=ann;password={}": "jdbc:sqlserver://db:1433;user=ann",
    "postgres://ann:{}@db:5432/shop#orders/by=a@b.c": "postgresql://ann@db:5432/shop#orders/by=a@b.c",
    "postgresql://ann:{}@db/shop": "postgresql://ann@db/shop",
    "postgresql://db/shop?user=ann&password={}&sslmode=allow#t": "postgresql://db/shop?user=ann&sslmode=allow#t",
    "postgresql://db/shop?token={}&port=1#t": "postgresql://db/shop?port=1#t",
    "postgresql://host=db password={}": "postgresql://host=db",
    "host=db password='{}' dbname=shop#orders": "host=db",
    "duckdb:///md:shop?motherduck_token={}": "duckdb:///md:shop",
    "tcp://ann:{}@head:8786": "tcp://head:8786",
    "ann:{}@head:8786": "head:8786",
    "https:/ann:{}@example.com/a.csv": "https:/example.com/a.csv",
    "example.com/a.csv?sig={}": "example.com/a.csv",
}


@pytest.mark.parametrize("address", ORDINARY)
def test_an_address_without_credentials_is_its_own_public_form(address):
    assert redact_address(address) == address


@pytest.mark.parametrize("template", WITH_SECRETS)
def test_the_public_form_does_not_depend_on_the_secret(template):
    secrets = Secrets(np.random.default_rng(0))
    for _ in range(400):
        address = template.format(secrets.new(), secrets.new())
        assert redact_address(address) == WITH_SECRETS[template], address


def test_a_client_is_given_the_password_that_was_typed():
    secrets = Secrets(np.random.default_rng(0))
    for _ in range(400):
        password = secrets.new()
        for address in (f"postgresql://ann:{password}@db/shop#t", f"postgresql://ann@db/shop?password={password}#t"):
            url = database_urls.connection_url(database_urls.parse_address(address))
            assert parse_qs(urlsplit(url).query)["password"] == [unquote(password)], address
        password = secrets.new(without="@")
        url = Location.of(f"https://ann:{password}@example.com/a.csv").secret_url
        assert unquote(urlsplit(url).password) == unquote(password)


def test_a_location_keeps_its_credentials_for_a_worker_and_its_password_for_its_neighbours():
    file = pickle.loads(pickle.dumps(Location.of("https://ann:word@example.com/in/a.csv?sig=a/b/")))
    assert file.secret_url == "https://ann:word@example.com/in/a.csv?sig=a/b/"
    assert (
        file.sibling("b.csv").secret_url
        == (file.parent / "b.csv").secret_url
        == "https://ann:word@example.com/in/b.csv"
    )
    assert repr(file) == "Location(url='https://example.com/in/a.csv')"
    assert Location.of("https://example.com/export?day=1") != Location.of("https://example.com/export?day=2")


def test_an_address_that_can_be_read_in_two_ways_is_refused():
    with pytest.raises(InputError, match=r"address of http://example.com/a.csv has a password .* %2F"):
        Location.of("http://ann:12/word@example.com/a.csv")


def test_a_file_that_is_named_like_a_url_opens_if_it_exists(tmp_path):
    downloaded = tmp_path / "a.csv?day=1"
    with pytest.raises(InputError, match="no file and no URL"):
        Location.of(downloaded)
    downloaded.write_text("a")
    assert Location.of(downloaded).read() == b"a"


def test_a_long_signature_is_redacted_from_a_message_that_quotes_only_a_part_of_it():
    signature = "a b'" * 300
    file = Location.of(f"https://example.com/a.csv?sig={signature}#part")
    for quoted in (signature, quote(signature), quote(quote(signature))):
        message = redact_message(f"403 at https://example.com/a.csv?sig={quoted} today", file.credentials)
        assert message == "403 at https://example.com/a.csv today"
