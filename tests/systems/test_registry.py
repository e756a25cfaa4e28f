"""What is packaged for MLflow holds none of the user's texts, unless the run was selected with `examples`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import dshift
from dshift.candidates.user import UserCall
from dshift.data.files import records
from dshift.errors import InputError
from dshift.modalities.text.removal import _with_standard_probes, model_without_texts
from tests.kinds.maps import bag_of_words
from tests.leaks import stored_files, unpacked

HERE = "python:tests.systems.test_registry"
STORED = Path(__file__).parents[1] / "stored"
PRIVATE = b"dear mrs"  # in every text

unfitted = TfidfVectorizer()
unfitted.text_column = "text"


def of_letters_only(texts):
    if not all(text.startswith("dear") for text in texts):
        raise KeyError("no such letter")
    return bag_of_words(texts)


of_letters_only.text_column = "text"


def letters(rows, seed=0, telling=True):
    """Texts that tell the label; or else texts that do not, beside a number that does."""
    rng = np.random.default_rng(seed)
    label = rng.integers(2, size=rows)
    topics = np.array(["a broken kettle", "a late parcel"])[label if telling else rng.integers(2, size=rows)]
    texts = [f"dear mrs {rng.integers(10**6)} we hear of {topic} today" for topic in topics]
    return pd.DataFrame({"text": texts, "size": rng.normal(size=rows) + 9 * label * (not telling), "label": label})


def selected(folder, telling=True, **options):
    tables = {"target": letters(40, 1, telling), "target_labeled": letters(20, 2, telling)}
    return dshift.select(letters(200, 0, telling), "label", **tables, committee=1, out=folder, **options)


def files_with_texts(folder):
    return [file for file, content in stored_files(folder).items() if PRIVATE in content]


@pytest.mark.extended
@pytest.mark.parametrize(
    "options",
    [{}, {"telling": False}, {"candidates": "python:tests.kinds.maps:bag_of_words"}],
    ids=["n-grams", "unread text", "user's map"],
)
def test_a_saved_or_logged_model_has_no_text_and_predicts_the_same(options, tmp_path, monkeypatch):
    import mlflow

    model = selected(tmp_path / "run", **options)
    assert files_with_texts(tmp_path / "run")
    (shared := tmp_path / "shared").mkdir()
    monkeypatch.chdir(shared)
    dshift.mlflow.save_model(model, "saved")
    mlflow.set_tracking_uri(f"sqlite:///{shared}/mlflow.db")
    try:
        with mlflow.start_run():
            logged = dshift.mlflow.log_model(tmp_path / "run")
        batch = letters(30, 3).drop(columns="label")
        params = {"probabilities": True, "explain": 1}
        for uri in ("saved", logged.model_uri):
            served = mlflow.pyfunc.load_model(uri).predict(batch, params).drop(columns="model")
            pd.testing.assert_frame_equal(served, model.predict_frame(batch, **params))
    finally:
        mlflow.set_tracking_uri(None)
    assert len(list(shared.rglob("model.npz"))) == 2 and not files_with_texts(shared)


@pytest.mark.extended
def test_texts_are_shared_only_with_examples_and_else_refused_with_the_reason(tmp_path):
    for name, reason in (("unfitted", "is fitted again"), ("of_letters_only", "no such letter")):
        with pytest.raises(InputError, match=f"{reason}.*examples=True"):
            dshift.mlflow.save_model(selected(tmp_path / name, candidates=f"{HERE}:{name}"), tmp_path / "saved")
    with pytest.raises(InputError, match="input_example"):
        dshift.mlflow.save_model(selected(tmp_path / "plain"), tmp_path / "saved", input_example=letters(2))
    assert not (tmp_path / "saved").exists()
    model = selected(tmp_path / "shown", candidates=f"{HERE}:unfitted", examples=True)
    dshift.mlflow.save_model(model, tmp_path / "saved")
    assert {"model.npz", "report.html"} <= {file.name for file in files_with_texts(tmp_path / "saved")}


@pytest.mark.extended
def test_an_updated_model_is_saved_with_no_text(tmp_path):
    selected(tmp_path / "run")
    model = dshift.update(tmp_path / "run", letters(600, 4).eval("label = 1 - label"), source=letters(200))
    assert "update" in model.result
    dshift.mlflow.save_model(model, tmp_path / "saved")
    assert not files_with_texts(tmp_path / "saved")


@pytest.mark.parametrize(
    "models", sorted(STORED.glob("0.*/**/models")), ids=lambda folder: str(folder.parent.relative_to(STORED))
)
def test_a_released_model_loses_its_texts_and_is_not_refused(models):
    model = dshift.load(models.parent)
    shared = model_without_texts(model._saved)
    content = b"".join(records.to_bytes(part) for part in (shared, *map(model._read_file, shared.files)))
    assert b'{"text": [["' not in unpacked(content) and b'{"text": ["' not in unpacked(content)


def test_a_function_of_text_from_an_early_release_is_checked_on_made_up_texts():
    texts = letters(9)[["text"]].to_numpy(object)
    call = UserCall.record("tests.kinds.maps:bag_of_words", 0, texts, labels=None)
    shared = _with_standard_probes(call)
    assert PRIVATE in records.to_bytes(call) and PRIVATE not in records.to_bytes(shared)
    np.testing.assert_array_equal(shared(texts), call(texts))
