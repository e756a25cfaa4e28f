"""The worked example, with two real pretrained models."""

import importlib.util
import os

import pandas as pd
import pytest

from tests.helpers import ROOT, absent, dshift, result_of

pytestmark = pytest.mark.extended
ENGLISH = {
    "food": ["bread", "cheese", "apples", "soup", "cake", "potatoes", "eggs", "sausages"],
    "animals": ["dogs", "horses", "birds", "cats", "rabbits", "squirrels", "bears", "goats"],
    "weather": ["rain", "snow", "fog", "thunderstorms", "sunshine", "clouds", "the heat", "the cold"],
}
GERMAN = {
    "food": ["Brot", "Käse", "Äpfel", "Suppe", "Kuchen", "Kartoffeln", "Eier", "Würste"],
    "animals": ["Hunde", "Pferde", "Vögel", "Katzen", "Kaninchen", "Eichhörnchen", "Bären", "Ziegen"],
    "weather": ["Regen", "Schnee", "Nebel", "Gewitter", "Sonnenschein", "Wolken", "die Hitze", "die Kälte"],
}


def sentences(words, frames):
    rows = [(frame.format(word), topic) for topic in words for word in words[topic] for frame in frames]
    return pd.DataFrame(rows, columns=["text", "topic"])


def test_the_multilingual_model_is_picked_for_a_german_target(tmp_path):
    if not importlib.util.find_spec("sentence_transformers"):
        absent("the `text` extra")
    sentences(ENGLISH, ["I like {}.", "We talked about {}.", "She hates {}.", "He paints {}."]).to_csv(
        tmp_path / "english.csv", index=False
    )
    target = sentences(GERMAN, ["Ich mag {}.", "Wir sprachen über {}.", "Sie hasst {}."])
    target.to_csv(tmp_path / "german.csv", index=False)
    (tmp_path / "job.toml").write_text(
        '[select]\nsource="english.csv"\ntarget="german.csv"\nlabel="topic"\ncandidates="python:text_models:MODELS"\n'
        'out="run"\n[predict]\ninput="german.csv"\nout="p.csv"'
    )
    dshift("run", "job.toml", "--workers", 1, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT / "examples")})
    assert result_of(tmp_path / "run")["selected"]["name"] == "python:text_models:MODELS[1]"
    assert (pd.read_csv(tmp_path / "p.csv").prediction == target.topic).mean() > 0.9
