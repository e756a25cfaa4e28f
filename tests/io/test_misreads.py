"""Inputs that are easy to read wrongly: each is read as its writer meant it, or refused with the cause."""

import json
import unicodedata

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr

import dshift
from dshift.data.tables.csv_options import CsvOptions
from dshift.data.tables.inputs import open_table
from dshift.opening import open_request
from dshift.pipeline.selection.plan import look_ahead
from tests.helpers import blobs, features
from tests.helpers import dshift as command

QUICK = {"candidates": "columns:a,b,c,d"}


def roles(data, **options):
    """What each column is taken for."""
    found = look_ahead(open_request(data, "label", None, None, None, **options))
    return {feature.name: feature.kind for feature in found.schema.features}


@pytest.mark.parametrize("marker", ["_delta_log/0.json", ".hoodie/a.commit", "metadata/v1.metadata.json"])
def test_a_folder_that_keeps_deleted_rows_is_refused_by_name(marker, tmp_path):
    blobs(10).to_parquet(tmp_path / "part.parquet")
    (tmp_path / marker).parent.mkdir()
    (tmp_path / marker).write_text("{}")
    with pytest.raises(ValueError, match=r"(Delta|Hudi|Iceberg) table"):
        open_table(tmp_path, "source")


def test_partition_keys_are_columns_and_the_row_order_is_warned_of(tmp_path):
    rows = blobs(240).assign(month=np.arange(240) % 12 + 1)
    rows.to_parquet(tmp_path / "t", partition_cols=["month", "label"])
    model = dshift.select(tmp_path / "t", "label", domain="month", out=tmp_path / "run", **QUICK)
    assert any("order of their names" in warning for warning in model.result["warnings"])
    with pytest.warns(UserWarning, match="order"):
        found = model.predict_frame(tmp_path / "t", keep=["month"])
    expected = pd.read_parquet(tmp_path / "t")
    assert (
        found.month.tolist() == expected.month.tolist()
        and np.mean(found.prediction == expected.label.astype(int)) > 0.95
    )


def test_parts_that_differ_by_index_or_encoding_are_one_table(tmp_path):
    rows = blobs(40).assign(site="north")
    rows[:20].to_parquet(tmp_path / "a.parquet")
    rows[20:].sample(frac=1, random_state=0).astype({"site": "category", "a": "float32"}).to_parquet(
        tmp_path / "b.parquet"
    )
    (tmp_path / "README.txt").write_text("notes")
    table = open_table(tmp_path, "source")
    assert list(table.types) == list(rows.columns) and "README.txt" in table.notices[0]
    assert next(table.batches(0, 40, 64, ["a"], ["site"])).others["site"].to_pylist() == ["north"] * 40


def test_a_stored_index_is_not_a_feature(tmp_path):
    dd.from_pandas(blobs(60), npartitions=2).to_parquet(tmp_path / "dask")
    blobs(60).rename_axis("visit").sample(frac=1, random_state=0).to_parquet(tmp_path / "named.parquet")
    assert list(roles(tmp_path / "dask")) == list(roles(tmp_path / "named.parquet")) == list("abcd")


def test_a_list_that_changes_length_is_named(tmp_path):
    vectors = [[0.0, 1.0]] * 5000 + [[2.0]]
    pd.DataFrame({"vector": vectors, "label": np.arange(5001) % 2}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=r"'vector' has 1 numbers in row 5,001"):
        dshift.select(tmp_path / "t.parquet", "label", candidates="embedding:vector", out=tmp_path / "run")


def test_declared_categories_and_codes_stored_as_text_are_not_read_as_numbers():
    rng = np.random.default_rng(0)
    rows = blobs(400).assign(
        plan=pd.Categorical(rng.choice(["1 year", "2 years"], 400)),
        grade=pd.Categorical(rng.integers(3, size=400)),
        code=rng.choice(["250.01", "401.9", "428.0"], 400),
        agent=[str(i) for i in rng.permutation(9000)[:400]],
        written=[f"{value:.5f}" for value in rng.normal(size=400)],
    )
    found = roles(rows)
    assert [found.get(name) for name in rows.columns[5:]] == ["category"] * 3 + [None, "number"]


def test_in_a_csv_file_only_a_stray_word_is_an_error(tmp_path):
    rng, file = np.random.default_rng(0), tmp_path / "t.csv"
    codes = [*map(str, range(400, 440)), "V57", "E888", "V45"]
    rows = blobs(800).assign(code=rng.choice(codes, 800), children=rng.choice(["0", "1", "2", "3+"], 800))
    rows.to_csv(file, index=False)
    assert roles(file)["code"] == roles(file)["children"] == "category"
    rows.assign(age=np.where(rng.random(800) < 0.1, "n.a.", rng.integers(20, 70, 800).astype(str))).to_csv(
        file, index=False
    )
    with pytest.raises(ValueError, match=r"--missing 'n\.a\.'"):
        roles(file)


def test_unicode_forms_are_one_name_category_and_label(tmp_path):
    towns = np.random.default_rng(0).choice(["Orléans", "Nîmes", "Liège"], 150)
    rows = pd.DataFrame({"cité": towns, "label": np.where(towns == "Nîmes", "été", "hiver")})
    other = rows.map(lambda text: unicodedata.normalize("NFD", text)).rename(
        columns={"cité": unicodedata.normalize("NFD", "cité")}
    )
    source = rows.assign(label=np.where(np.arange(150) % 2, rows.label, other.label))
    model = dshift.select(source, "label", candidates="subsets:1", out=tmp_path)
    assert model.predict(other).tolist() == rows.label.tolist()


def test_frames_are_matched_by_names_that_are_numbers(tmp_path):
    rows = blobs(150).set_axis([0, 1, 2, 3, "label"], axis=1)
    model = dshift.select(rows, "label", ignore=[3], candidates="subsets:3", out=tmp_path)
    for columns in ([0, 1, 2], [2, 0, 1, "label"]):
        assert np.mean(model.predict(rows[columns]) == rows.label) > 0.95


@pytest.mark.parametrize(
    ("text", "options", "names", "first"),
    [
        ('"a","b"\n"1",0.5,x\n"2",1.5,y\n"3",2,y\n', {}, ["Unnamed: 0", "a", "b"], ["1", "0.5", "x"]),
        ("a,b\n1,0.5,\n2,1.5,\n3,2,\n", {}, ["a", "b", "Unnamed: 2"], ["1", "0.5", ""]),
        (
            "  1.5    2  x\n -10.25  3  y\n 4 5 z\n",
            {"separator": " "},
            ["column0", "column1", "column2"],
            ["1.5", "2", "x"],
        ),
        ("yes,no,sick\nno,no,well\nyes,yes,sick\n", {}, ["column0", "column1", "column2"], ["yes", "no", "sick"]),
    ],
)
def test_row_names_trailing_commas_space_separators_and_no_header_are_recognised(text, options, names, first, tmp_path):
    (tmp_path / "t.data").write_text(text)
    table = open_table(tmp_path / "t.data", "source", CsvOptions(**options))
    batch = next(table.batches(0, 3, 8, [], list(table.types)))
    assert list(table.types) == names and [batch.others[name][0].as_py() for name in names] == first and len(batch) == 3


def test_an_arff_file_is_refused_by_name(tmp_path):
    (tmp_path / "t.arff").write_text("@relation r\n@attribute a numeric\n@data\n" + blobs(30).to_csv(header=False))
    with pytest.raises(ValueError, match="ARFF"):
        roles(tmp_path / "t.arff")


def test_a_store_that_holds_the_users_arrays_is_never_replaced(tmp_path):
    model = dshift.select(blobs(60), "label", out=tmp_path / "run", **QUICK)
    zarr.open_group(tmp_path / "theirs.zarr", mode="w", zarr_format=2).create_array("prediction", data=np.arange(3))
    for _ in range(2):
        model.write_predictions(blobs(20), tmp_path / "ours.zarr")
    zarr.open_group(tmp_path / "ours.zarr").create_array("notes", data=np.arange(3))
    for name in ("theirs.zarr", "ours.zarr"):
        with pytest.raises(ValueError, match="something other than predictions"):
            model.write_predictions(blobs(20), tmp_path / name)


def test_error_advice_spells_an_option_as_the_interface_in_use_does(tmp_path):
    rows = blobs(60).assign(a=np.inf)
    rows.to_parquet(file := tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=r"^(?!.*--).*`ignore` the column\.$"):
        dshift.select(rows, "label", out=tmp_path / "run")
    with pytest.raises(ValueError, match=r"^(?!.*--).*`ignore` the column\.$"):
        dshift.ShiftClassifier().fit(features(rows), rows.label)
    said = command("select", "--source", file, "--label", "label", "--out", tmp_path / "run", status=2).stderr
    assert said.strip().endswith("--ignore the column.")
    (tmp_path / "job.toml").write_text(f'[select]\nsource = {json.dumps(str(file))}\nlabel = "label"\nout = "run"')
    assert "`select.ignore` the column" in command("run", "job.toml", status=2, cwd=tmp_path).stderr


def test_no_option_is_dropped_in_silence(tmp_path):
    result = dshift.select(blobs(60), "label", rule="source-margin", budget=1, out=tmp_path, **QUICK).result
    assert [warning.split()[0] for warning in result["warnings"] if "does not apply" in warning] == ["--budget"]
    twice = ("--embedding", "text=a.npy", "--embedding", "text=b.npy")
    assert "one name to two arrays" in command("ingest", "t.csv", "t.zarr", *twice, status=2, cwd=tmp_path).stderr


@pytest.mark.extended
def test_a_declared_category_reaches_the_workers(tmp_path):
    rows = blobs(90).assign(grade=lambda own: pd.Categorical(own.label * 7 % 3))
    model = dshift.select(rows, "label", candidates="columns:grade", workers=1, out=tmp_path)
    assert model.transform(rows).shape[1] == 3
