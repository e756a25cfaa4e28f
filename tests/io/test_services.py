"""What libraries and services really do, and what reading from them costs."""

import http.server
import os
import threading

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import zarr
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import dshift
from dshift.candidates.user import UserCall
from dshift.data.files import location
from dshift.data.files.location import Location
from dshift.data.tables.inputs import open_table
from dshift.pipeline.selection import budget
from tests import helpers
from tests.helpers import blobs, features

PIPED, UNWEIGHABLE = make_pipeline(LogisticRegression()), KNeighborsClassifier(25)
VOTING = VotingClassifier([("only", LogisticRegression())], voting="soft")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return dshift.select(blobs(200), "label", candidates="columns:a,b,c", k=5, out=tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(
    ("log", "data"), [("_delta_log/0.json", ""), (".hoodie/0", ""), ("metadata/1.metadata.json", "data")]
)
def test_a_partition_of_a_table_format_is_refused(log, data, model, tmp_path):
    (partition := tmp_path / data / "day=1" / "hour=2").mkdir(parents=True)
    blobs(10).to_parquet(partition / "0.parquet")
    assert len(model.predict(partition)) == 10
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).touch()
    with pytest.raises(ValueError, match=r"also hold deleted rows|Delta table"):
        model.predict(partition)


def test_a_linked_partition_is_read_and_a_loop_is_not(model, tmp_path):
    for folder in ("t/day=1", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
        blobs(10).to_parquet(tmp_path / folder / "0.parquet")
    (tmp_path / "t/day=2").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "t/day=1/up").symlink_to(tmp_path / "t")
    assert len(model.predict(tmp_path / "t")) == 20


def test_http_503s_are_retried_and_an_edited_file_gets_a_new_fingerprint(tmp_path):
    failures = [503, 503]

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(failures.pop()) if failures else super().send_head()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), lambda *a: Handler(*a, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        file, marks = Location(f"http://127.0.0.1:{server.server_port}/t.csv"), set()
        for text in ("a\n1\n", "a\n2\n"):
            (tmp_path / "t.csv").write_text(text)
            assert file.exists() and not file.sibling("absent.csv").exists()
            marks.add(file.fingerprint())
        server.shutdown()
    assert len(marks) == 2


def test_a_lost_shard_is_noticed(tmp_path):
    zarr.create_array(store := tmp_path / "x.zarr", data=np.ones((110, 12)), chunks=(10, 1), shards=(100, 10))
    assert not open_table(store, "table").notices
    os.remove(store / "c/0/0")
    assert "1 chunks of 'X' are absent" in open_table(store, "table").notices[0]


@pytest.mark.parametrize("name", ["PIPED", "VOTING", "UNWEIGHABLE"])
def test_weights_reach_any_classifier(name):
    rows = np.random.default_rng(0).normal(size=(900, 1))
    heavy = np.arange(900) % 3 == 0
    call = UserCall.record(f"{__name__}:{name}", 0, rows, (rows[:, 0] > 0) == heavy, np.where(heavy, 1, 0.001))
    assert call(np.array([[1.0]]))[0, 1] > 0.8


def test_reweighting_leaves_out_rows_with_no_label():
    source = blobs(300)
    fitted = dshift.ReweightedClassifier(VOTING, method="weights")
    fitted.fit(features(source), source.label.mask(source.index % 9 == 0), X_target=features(source) + 0.1)
    assert fitted.score(features(source), source.label) > 0.95


def test_an_escaped_header_still_joins_and_a_row_of_totals_is_warned_of(model, tmp_path):
    batch = blobs(50).assign(**{"@id": range(50)})
    model.write_predictions(batch, tmp_path / "p.csv", keep=["@id"])
    assert dshift.score(tmp_path / "p.csv", batch, key="@id")["matched"] == 50
    pd.concat([batch, batch.sum().to_frame().T]).to_csv(tmp_path / "t.csv", index=False)
    with pytest.warns(UserWarning, match="row of totals"):
        model.predict(tmp_path / "t.csv")


def test_a_remote_parquet_file_is_read_once_and_only_in_the_columns_needed(model, monkeypatch):
    wide, file = (
        blobs(60_000).assign(**{f"x{i}": np.arange(60_000) / (i + 3) for i in range(12)}),
        Location("memory://t.parquet"),
    )
    file.write(wide.to_parquet(row_group_size=1000))
    footer, sizes, read = pq.read_metadata(file.open()), [], location.RemoteFile.read
    needed = sum(footer.row_group(group).column(i).total_compressed_size for group in range(60) for i in range(3))
    monkeypatch.setattr(location.RemoteFile, "read", lambda *a: sizes.append(len(content := read(*a))) or content)
    assert (model.predict(file.url) == wide.label).mean() > 0.99
    assert needed < sum(sizes) < 1.5 * needed
    file.remove()


def test_predictions_in_a_folder_of_parts_equal_those_in_one_file(model, tmp_path):
    blobs(20_000).assign(id=range(20_000)).to_parquet(batch := tmp_path / "batch.parquet", row_group_size=3000)
    model.write_predictions(batch, tmp_path / "one.parquet", keep=["id"])
    for folder in (f"{tmp_path}/parts/", f"{tmp_path}/parts/", "memory://parts/"):
        model.write_predictions(batch, folder, keep=["id"])
        pd.testing.assert_frame_equal(pd.read_parquet(folder), pd.read_parquet(tmp_path / "one.parquet"))
    assert len(list(tmp_path.glob("parts/*.parquet"))) > 1 and not list(tmp_path.glob(".parts*/"))
    assert dshift.score(tmp_path / "parts", batch, key="id")["estimated"] is not None
    (tmp_path / "parts" / "mine.txt").write_text("mine")
    assert (
        "something other"
        in helpers.dshift("predict", model._run.location, batch, "--out", f"{tmp_path}/parts/", status=2).stderr
    )
    Location("memory://parts").remove()


def test_the_parts_hold_every_row_once_in_a_file_for_each_span(tmp_path, monkeypatch):
    from dshift.data.features import rows
    from dshift.pipeline.scan.sampler import Sampler

    positions, files, later_part = [], set(), Sampler.later_part

    def spying(sampler, number, samples):
        block = later_part(sampler, number, samples)
        positions.extend([*block.positions, *(samples.blocks["source"].positions if number == 1 else ())])
        files.add(sum(name.endswith(".pieces") for name in (sampler.folder / "dealt").names()))
        return block

    monkeypatch.setattr(Sampler, "later_part", spying)
    monkeypatch.setattr(budget, "MAX_PART_ROWS", 2000)
    monkeypatch.setattr(rows, "batch_rows", lambda _: 1024)
    result = (
        dshift.ShiftClassifier(committee=9)
        .fit(features(source := helpers.planted(48_000, columns=3)), source.label)
        .result_
    )
    assert result["budget"]["parts"] == 24 and sorted(positions) == list(range(48_000)) and files == {6}
