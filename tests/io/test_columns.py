"""What becomes of each kind of column."""

import numpy as np
import pandas as pd
import pytest

import dshift
from tests.helpers import blobs, decisions, planted


def test_missing_cells_are_imputed_from_the_source_and_counted(tmp_path):
    source, target = blobs(200), blobs(50, seed=1, shift=3).astype({"a": object})
    source.loc[:6, "a"] = np.nan
    target.loc[:2, "a"] = ["", "NA", "?"]
    target.to_csv(tmp_path / "t.csv", index=False)
    model = dshift.select(source, "label", target=tmp_path / "t.csv", candidates="columns:a", out=tmp_path / "run")
    assert model.result["imputed"] == {"source": {"a": 7}, "target": {"a": 3}}
    expected = (np.array([source.a.mean()] * 3 + target.a[3:].tolist()) - source.a.mean()) / source.a.std(ddof=0)
    np.testing.assert_allclose(model.transform(tmp_path / "t.csv")[:, 0], expected, atol=1e-5)


def test_a_column_subset_takes_a_categorical_column_whole(tmp_path):
    source = blobs(300).assign(colour=lambda frame: pd.Categorical(np.array(["red", "green", "blue"])[frame.label]))
    model = dshift.select(source, "label", candidates="subsets:1", out=tmp_path / "run")
    assert model.result["selected"]["columns"] == ["colour"] and len(model.result["candidates"]) == 5
    target = pd.DataFrame({"colour": [" RED", "blue", "mauve"]})
    found = model.predict_frame(target)
    assert found.prediction[:2].tolist() == [0, 2] and found.supported.tolist() == [True, True, False]
    assert "rare in the source, or absent" in model.write_predictions(target, tmp_path / "p.csv")["warnings"][0]


def test_numbers_are_categories_only_on_request(tmp_path):
    source = blobs(300).assign(code=lambda frame: frame.label * 10)
    for name, asked, width in (("numbers", [], 1), ("categories", ["code"], 3)):
        model = dshift.select(source, "label", candidates="columns:code", categorical=asked, out=tmp_path / name)
        assert model.transform(source).shape[1] == width


def test_ids_dates_and_free_text_are_set_aside_with_a_notice(tmp_path):
    plain = blobs(200)
    days = pd.date_range("2024-01-01", periods=200)
    source = plain.assign(
        patient_id=np.arange(200) + 5000,
        code=[f"P{i}" for i in range(200)],
        day=days,
        typed=days.strftime("%d/%m/%Y"),
        remark=[f"seen on ward {i % 3} and sent home" for i in range(200)],
    )
    model, expected = (
        dshift.select(rows, "label", candidates="subsets:2", out=tmp_path / str(i))
        for i, rows in enumerate((source, plain))
    )
    assert decisions(model.result) == decisions(expected.result)
    assert all(
        repr(name) in " ".join(model.result["warnings"]) for name in ("patient_id", "code", "day", "typed", "remark")
    )


def test_a_column_that_leaks_the_label_is_warned_of(tmp_path):
    source = (
        planted(2000).drop(columns="f2").assign(refund=lambda frame: np.where(frame.label == "yes", frame.f3**2 + 1, 0))
    )
    warnings = [
        dshift.select(source, "label", candidates="subsets:2", ignore=ignored, out=tmp_path / str(len(ignored))).result[
            "warnings"
        ]
        for ignored in ([], ["refund"])
    ]
    assert "leak: 'refund'" in warnings[0][0] and not warnings[1]


def test_labels_in_the_target_are_never_read(tmp_path):
    source, target = planted(600), planted(300, shifted=True)
    results = [
        decisions(dshift.select(source, "label", target=rows, out=tmp_path / str(i)).result)
        for i, rows in enumerate((target, target.drop(columns="label"), target.assign(label=np.inf)))
    ]
    assert results[0] == results[1] == results[2]


def test_a_fault_late_in_the_target_names_its_cell(tmp_path):
    target = blobs(70_000, seed=1)
    target.loc[69_000, "c"] = -np.inf
    model = dshift.select(blobs(200), "label", target=target, out=tmp_path / "run")
    assert "column 'c' is infinite in row 69,001" in str(model.result.warnings)
    with pytest.raises(ValueError, match="column 'c' is infinite in row 1"):
        dshift.select(blobs(200), "label", target=target[:100].assign(c=np.inf), out=tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("cell", [1.7e308, -1e200])
def test_a_huge_cell_is_refused_in_a_source_and_is_missing_in_a_batch(cell, tmp_path):
    model, table = dshift.select(blobs(100), "label", out=tmp_path / "run"), blobs(100)
    table.loc[3, "c"] = cell
    with pytest.raises(ValueError, match=r"column 'c' is beyond .* in row 4"):
        dshift.select(table, "label", out=tmp_path / "other")
    with pytest.warns(UserWarning, match=r"column 'c' is beyond .* in row 4"):
        assert (model.predict_proba(table) == model.predict_proba(table.replace(cell, np.nan))).all()


def test_unnamed_columns_must_be_as_many_as_the_sources(tmp_path):
    X, y = blobs(100).to_numpy()[:, :4], blobs(100).label
    with pytest.raises(ValueError, match="5 unnamed columns, but the source has 4"):
        dshift.select(X, y, out=tmp_path).predict(np.column_stack([y, X]))


def test_masked_cells_are_missing(tmp_path):
    X = np.ma.masked_greater(blobs(100).to_numpy()[:, :4], 7)
    assert sum(dshift.select(X, blobs(100).label, out=tmp_path).result["imputed"]["source"].values()) == X.mask.sum()


def test_one_wrong_label_does_not_outweigh_the_source(tmp_path):
    source = blobs(300).assign(label=lambda frame: frame.label == 0)
    wrong = source[:1].assign(label=~source.label[:1])
    result = dshift.select(
        source, "label", target=source, target_labeled=wrong, candidates="subsets:1", out=tmp_path
    ).result
    assert result["selected"]["columns"] == ["a"] and result["verdict"] != "no-candidate-fits"
