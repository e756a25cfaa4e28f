"""Whatever decides a result is in its fingerprint, and travels with its tasks."""

import sys

import numpy as np
import pandas as pd
import pytest

import dshift
from dshift.candidates.user import import_user_object
from dshift.data.files.location import Location
from dshift.modalities.encoders import cache as encoder_cache
from dshift.options import OutputOptions
from dshift.pipeline.prediction.columns import OutputColumns

MAP = """import numpy as np
def embed(texts):
    rows = [[text[0] == "a", text[0] == "b", int(text[1:]) % 7 / 50] for text in texts]
    return np.array(rows) @ np.load("weights.npy")
embed.text_column = "text"
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / f"{tmp_path.name}.py"
    sys.modules.pop(tmp_path.name, None)


def texts(first):
    label = np.random.default_rng(first).integers(2, size=100)
    return pd.DataFrame({"text": [f"{'ab'[code]}{first + i}" for i, code in enumerate(label)], "label": label})


def test_retrained_weights_are_never_mixed_with_cached_vectors(module):
    module.write_text(MAP)
    given = {"candidates": f"python:{module.stem}:embed", "cache": "cache", "out": "run", "overwrite": True}
    np.save("weights.npy", np.eye(3))
    dshift.select(texts(0), "label", **given).predict(later := texts(500))
    np.save("weights.npy", np.eye(3)[[1, 0, 2]])
    for source in (texts(0), texts(1000)):  # the run is the same, and then nothing of its source is in the cache
        assert (dshift.select(source, "label", **given).predict(later) == later.label).all()


def test_an_edited_module_is_run_again(module):
    for answer in (1, 2):  # within one second, and of one size
        module.write_text(f"def answer():\n    return {answer}\n")
        assert import_user_object(f"{module.stem}:answer")() == answer


def test_costs_are_read_once_and_their_url_keeps_no_secret(tmp_path):
    table = pd.DataFrame({"a": np.arange(100.0), "label": np.arange(100) % 3 == 0})
    (costs := Location.of("memory://me:SECRET@costs/costs.csv")).write(b"true,False,True\nFalse,0,1\nTrue,50,0\n")
    model = dshift.select(table, "label", candidates="columns:a", decide=f"costs:{costs.secret_url}", out=tmp_path)
    assert not any(b"SECRET" in file.read_bytes() for file in tmp_path.rglob("*.*"))
    options = OutputOptions(decide=f"costs:{costs.secret_url}")
    columns = OutputColumns.of(options, model._saved, model._open_table(table, "input", None))
    costs.remove()
    assert columns.with_thresholds(model._saved).decision.costs.tolist() == [[0, 1], [50, 0]]


def test_a_cache_of_many_shards_answers_as_a_dict_from_few_files(tmp_path, monkeypatch):
    rng, plain, store, opened = np.random.default_rng(0), {}, encoder_cache.Cache(Location.of(tmp_path)), []
    asked = np.arange(-500, 500)
    for _ in range(40):
        keys = np.unique(rng.integers(-500, 500, size=20))
        store.add(keys, np.column_stack([keys, -keys]))
        plain |= {key: [key, -key] for key in keys.tolist()}
        assert store.holds(asked).tolist() == [key in plain for key in asked.tolist()]
    encoder_cache._remembered_indexes.clear()
    monkeypatch.setattr(
        encoder_cache.records, "load", lambda file, load=encoder_cache.records.load: opened.append(file) or load(file)
    )
    rows, pieces = store.look_up(asked)
    assert dict(zip(asked[rows].tolist(), np.concatenate(pieces).tolist(), strict=True)) == plain and len(opened) < 12
