"""A lakehouse table, and a partition of predictions, is known again exactly when it has the same rows."""

import datetime
import json
import os
import struct
import uuid
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dshift
from dshift.data.files.location import Location
from dshift.data.tables.inputs import input_record, open_table, reopen_input
from dshift.errors import InputError
from dshift.integrations.delta_predictions import Partition
from dshift.integrations.lake import LakeTable
from dshift.lifecycle.jobs import read_job, run_job
from tests.helpers import dshift as command
from tests.systems.rows import predictions_in, read

pytestmark = pytest.mark.extended


def rows(count, first=0):
    x = np.random.default_rng(first).random(count)
    return pa.table({"id": first + np.arange(count), "x": x, "late": x > 0.5})


def fingerprint(address):
    return open_table(address, "").fingerprint()


def run(text, **options):
    Location.of("job.toml").write(text.encode())
    run_job(read_job(Location.of("job.toml"), datetime.date(2030, 1, 1)), **options)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def iceberg(catalog):
    """An empty table, and its address."""
    name = f"shop.t{uuid.uuid4().hex}"
    return catalog.create_table(name, rows(1).schema), f"iceberg:lake.{name}"


def import_file(table, file, content):
    file.parent.mkdir(exist_ok=True)
    pq.write_table(content, file, compression=None)
    if table.current_snapshot():
        table.delete()
    table.add_files([file.as_uri()])


def test_an_iceberg_snapshot_is_reopened_under_the_schema_that_it_was_read_with(iceberg):
    from pyiceberg.types import DoubleType

    table, address = iceberg
    with table.update_spec() as spec:
        spec.add_identity("late")
    table.append(rows(40))
    changes = [
        lambda schema: schema.rename_column("x", "y"),
        lambda schema: schema.delete_column("y"),
        lambda schema: schema.add_column("y", DoubleType()),
        lambda schema: schema.move_after("y", "id"),  # the names and types are now those after the first change
        lambda schema: schema.rename_column("late", "slow"),
    ]
    readings = []
    for change in changes:
        with table.update_schema() as schema:
            change(schema)
        flag = table.schema().find_column_name(3)
        for part in (address, f"{address}/{flag}=true"):
            readings.append((input_record(open_table(part, "")), read(part)))
    table.delete("id < 5")
    assert len({record["fingerprint"] for record, _ in readings}) == len(readings)
    for record, expected in readings:
        assert read(reopen_input(record, "")[0]) == expected


def test_an_imported_iceberg_file_is_not_taken_for_another_of_its_name(iceberg, tmp_path):
    table, address = iceberg
    first = rows(50)
    mended = first.set_column(1, "x", first["x"].take([1, 0, *range(2, 50)]))  # which has the same footer
    found = []
    for folder, content in [("first", first), ("second", mended), ("second", first)]:
        import_file(table, tmp_path / folder / "part-0.parquet", content)
        found.append(input_record(open_table(address, "")))
    assert len({record["fingerprint"] for record in found}) == 3
    assert read(reopen_input(found[0], "")[0]) == first
    pq.write_table(rows(50, 100), tmp_path / "first/part-0.parquet")
    with pytest.raises(InputError, match="has changed"):
        reopen_input(found[0], "")


def delta_commit(folder, *actions):
    """Commits as Spark would, after creating the table if need be."""
    log = folder / "_delta_log"
    if not log.exists():
        log.mkdir(parents=True)
        columns = {"id": "long", "x": "double", "late": "boolean"}
        fields = [{"name": name, "type": kind, "nullable": True, "metadata": {}} for name, kind in columns.items()]
        described = {"id": "t", "format": {"provider": "parquet", "options": {}}, "partitionColumns": []}
        described |= {"schemaString": json.dumps({"type": "struct", "fields": fields}), "configuration": {}}
        protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
        protocol |= dict.fromkeys(["readerFeatures", "writerFeatures"], ("deletionVectors",))
        actions = ({"protocol": protocol}, {"metaData": described}, *actions)
    (log / f"{len(os.listdir(log)):020}.json").write_text("".join(json.dumps(action) + "\n" for action in actions))


def delta_add(folder, path, content, deleted=()):
    from pyroaring import BitMap

    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(content, folder / path)
    added = {"path": path.replace(" ", "%20"), "partitionValues": {}, "size": (folder / path).stat().st_size}
    added |= {"modificationTime": 1, "dataChange": True, "stats": json.dumps({"numRecords": len(content)})}
    if deleted:
        bitmap = struct.pack("<iqi", 1681511377, 1, 0) + BitMap(deleted).serialize()
        file = folder / f"deletion_vector_{uuid.uuid4()}.bin"
        file.write_bytes(b"\1" + struct.pack(">i", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap)))
        added["deletionVector"] = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1}
        added["deletionVector"] |= {"sizeInBytes": len(bitmap), "cardinality": len(deleted)}
    return {"add": added}


def test_an_imported_delta_file_is_not_taken_for_another_of_its_name(tmp_path):
    table = tmp_path / "table"
    delta_commit(table, delta_add(table, "first/part-0.parquet", rows(50)))
    first = open_table(table, "")
    removed = {"remove": {"path": "first/part-0.parquet", "dataChange": True}}
    delta_commit(table, removed, delta_add(table, "second/part-0.parquet", rows(50, 100)))
    assert read(table) == rows(50, 100) and fingerprint(table) != first.fingerprint()
    in_release_0_5 = "4d685d4639721c29fc16e5c295731affcf101505a3305fdfbca4b097540c0b9e"
    assert first.legacy_fingerprint() == in_release_0_5


def test_a_deletion_vector_applies_to_its_own_file_alone(tmp_path):
    table = tmp_path / "a table"
    deleted = {0: [0, 1], 10: [7], 20: []}
    delta_commit(table, *(delta_add(table, f"of {n}/part-0.parquet", rows(10, n), own) for n, own in deleted.items()))
    (tmp_path / "link").symlink_to(table)
    for address in (table, tmp_path / "link"):
        assert read(address)["id"].to_pylist() == [row for row in range(30) if row not in (0, 1, 17)]


def test_a_job_that_release_0_5_finished_on_imported_files_stays_finished_until_they_change(
    iceberg, tmp_path, monkeypatch
):
    table, address = iceberg
    import_file(table, tmp_path / "first/part-0.parquet", rows(200))
    job = f"""
        [[ingest]]
        input = "{address}"
        out = "copy.zarr"
        [select]
        source = "{address}"
        label = "late"
        committee = 1
        out = "run"
        [predict]
        input = "{address}"
        out = "p.parquet"
    """

    def stamps():
        run(job)
        dshift.reweight(address, rows(200, 500), "late", ignore="id", out="weights")
        files = ["copy.zarr/zarr.json", "run/result.json", "p.parquet", "weights/result.json"]
        return [os.stat(file).st_mtime_ns for file in files]

    with monkeypatch.context() as as_in_release_0_5:
        as_in_release_0_5.setattr(LakeTable, "_distinctions", [])
        finished = stamps()
    assert stamps() == finished
    assert reopen_input(dshift.load("run").result["inputs"]["source"], "")[0].rows == 200
    import_file(table, tmp_path / "second/part-0.parquet", rows(300, 1000))
    run(job, overwrite=True)
    assert pq.read_table("p.parquet").num_rows == 300
    assert sum(line["source_rows"] for line in dshift.load("run").result["classes"]) == 300


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    dshift.select(rows(300), "late", ignore="id", committee=1, out=folder)
    return folder


@pytest.fixture
def night(model_folder):
    """Runs a job that writes to a Delta table, on these rows or on the last ones. Returns whether it committed."""
    from deltalake import DeltaTable

    def run_night(batch=None):
        if batch is not None:
            pq.write_table(batch, "batch.parquet")
        before = DeltaTable("out").version() if os.path.exists("out") else None
        run(f'[predict]\nrun = "{model_folder}"\ninput = "batch.parquet"\nout = "delta:out"\nkeep = ["id"]')
        return DeltaTable("out").version() != before

    return run_night


def origin():
    (partition,) = Partition.all_in(Location.of("out/dshift_date=2030-01-01"))
    return partition.read()[1]


def test_restored_predictions_have_their_own_origin_and_are_written_again(night):
    from deltalake import DeltaTable

    night(rows(50, 100))
    first = origin()
    night(rows(50, 200))
    second = origin()
    DeltaTable("out").restore(0)
    assert origin() == first != second
    DeltaTable("out").optimize.z_order(["confidence"])
    assert origin() == first
    assert night() and predictions_in("out").id.min() == 200 and origin() == second


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table.delete("id = 107"),
        lambda table: table.update({"prediction": "NOT prediction"}, predicate="id = 107"),
        lambda table: table.update({"confidence": "NULL"}, predicate="id = 107"),
        lambda table: table.update({"id": "215 - id"}, predicate="id IN (107, 108)"),
    ],
    ids=["deleted", "flipped", "emptied", "swapped"],
)
def test_predictions_that_a_user_has_edited_have_no_origin_and_are_written_again(edit, night):
    from deltalake import DeltaTable

    night(rows(50, 100))
    written = predictions_in("out")
    edit(DeltaTable("out"))
    assert not origin()
    assert night() and predictions_in("out").equals(written)


def test_compaction_and_other_columns_leave_a_job_finished(night, model_folder):
    from deltalake import DeltaTable, Field

    night(rows(50, 100))
    written = origin()
    batch = rows(20).append_column("tags", pa.array([["a"], None] * 10))
    batch = batch.append_column("day", pa.array([datetime.date(2030, 1, 2)] * 20))
    given = {"date": "2030-01-02", "keep": ["tags", "day"], "probabilities": True}
    dshift.load(model_folder).write_predictions(batch, "delta:out", **given)
    DeltaTable("out").alter.add_columns(Field("note", "string"))
    DeltaTable("out").update({"note": "'seen'"}, predicate="id < 110")
    DeltaTable("out").optimize.z_order(["confidence"])
    DeltaTable("out").vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert not night() and origin() == written


def test_a_copy_of_a_job_that_loses_the_first_commit_ends_well_and_adds_no_row(model_folder, monkeypatch):
    import deltalake

    pq.write_table(rows(50), "batch.parquet")
    write = deltalake.write_deltalake

    def overtaken(place, reader, **options):
        def after_the_other_copy(batches):
            words = ["predict", model_folder, "batch.parquet", "--keep", "id", "--out", "delta:out"]
            command(*words, "--date", "2030-01-01", env=os.environ)
            yield from batches

        monkeypatch.setattr(deltalake, "write_deltalake", write)
        write(place, pa.RecordBatchReader.from_batches(reader.schema, after_the_other_copy(list(reader))), **options)

    monkeypatch.setattr(deltalake, "write_deltalake", overtaken)
    dshift.load(model_folder).write_predictions("batch.parquet", "delta:out", keep=["id"], date="2030-01-01")
    assert predictions_in("out").id.tolist() == list(range(50)) and deltalake.DeltaTable("out").version() == 0
