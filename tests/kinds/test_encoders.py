import importlib.util
import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dshift
from dshift.errors import InputError
from dshift.kinds import encoders
from dshift.tables import pictures
from dshift.tables.inputs import open_table
from dshift.tables.pictures import picture_marks
from tests.helpers import absent


def saved(picture, form="PNG", **options):
    picture.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "colour", "form", "expected"),
    [
        ("L", 100, "PNG", (100, 100, 100)),
        ("I;16", 25700, "PNG", (100, 100, 100)),
        ("RGBA", (255, 0, 0, 0), "PNG", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
    ],
)
def test_every_mode_becomes_rgb(mode, colour, form, expected):
    picture = pictures.decoded(saved(Image.new(mode, (8, 8), colour), form))
    assert picture.mode == "RGB" and picture.getpixel((4, 4)) == pytest.approx(expected, abs=3)


def test_rotation_is_honoured_and_bad_pictures_are_told_apart(monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = saved(Image.new("RGB", (30, 10)), "JPEG", exif=exif)
    assert pictures.decoded(content).size == (10, 30) and pictures.decoded(content[:100]) is None
    monkeypatch.setattr(pictures, "MOST_PIXELS", 200)
    with pytest.raises(InputError, match="pixels"):
        pictures.decoded(content)


def test_a_cell_may_hold_bytes_a_path_or_both_but_no_foreign_url(tmp_path):
    (tmp_path / "a.png").write_bytes(content := saved(Image.new("L", (4, 4))))
    (tmp_path / "t.csv").write_text("image,label\na.png,x\n")
    table = open_table(tmp_path / "t.csv", "source")
    for cell in (content, "a.png", str(tmp_path / "a.png"), {"bytes": content, "path": "b"}, {"path": "a.png"}):
        assert pictures.content_of(table, cell) == content
    assert [pictures.content_of(table, cell) for cell in ("b.png", None, f"file://{tmp_path}/a.png")] == [None] * 3
    with pytest.raises(InputError, match="need an encoder"):
        dshift.select(tmp_path / "t.csv", "label", out=tmp_path / "run")


def test_the_race_drops_what_adds_nothing_or_leaves_the_target_uncovered():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=1000)

    def entrant(signal, shift=0):
        source, target = (rng.normal(size=(1000, 8)) + signal * labels[:, None] for _ in range(2))
        return encoders.entrant_of(source, labels, np.zeros(1000, int), target[:200] + shift, 2)

    good, other, useless, stranded = entrant(0.6), entrant(0.6), entrant(0), entrant(0.8, shift=9)
    assert encoders.survivors([useless, good, other, stranded], [600] * 4, last=True) == [1, 2]
    assert encoders.survivors([good, good], [600, 6], last=True) == [1]


@pytest.mark.extended
def test_pictures_on_workers_with_one_unreadable(tmp_path):
    if not importlib.util.find_spec("timm"):
        absent("the `image` extra")
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    cells = [saved(Image.fromarray(rng.integers(256, size=(4 + 60 * y, 4 + 60 * y), dtype="u1"))) for y in labels]
    source, given = pd.DataFrame({"photo": cells, "label": labels}), {"encoders": "timm/resnet18.a1_in1k"}
    model = dshift.select(source, "label", target=source[:6], out=tmp_path / "run", workers=1, examples=True, **given)
    assert len(model.result["encoders"][0]["revision"]) == 40 and "data:image/jpeg" in str(model.result["views"])
    with pytest.warns(UserWarning, match="unreadable 'photo'.* row 3"):
        frame = model.predict_frame(pd.DataFrame({"photo": [*cells[:2], b"\x89PNG cut short"]}))
    assert frame.prediction[:2].tolist() == [0, 1] and not frame.supported[2]
    assert model.neighbors(source[5:7], k=2)[:, 0].tolist() == [5, 6]
    with pytest.raises(InputError, match="Check its spelling"):
        dshift.select(source, "label", encoders="not a name", out=tmp_path / "other")


def test_named_pictures_are_fingerprinted_and_shown_only_from_the_tables_folder(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("data/a.png", "private.png"):
        (tmp_path / name).write_bytes(saved(Image.new("L", (4, 4))))
    (tmp_path / "data/link.png").symlink_to(tmp_path / "private.png")
    cells = ["a.png", "../private.png", str(tmp_path / "private.png"), "link.png"]
    pd.DataFrame({"image": cells, "label": 1}).to_csv(tmp_path / "data/t.csv", index=False)
    table, marks = open_table(tmp_path / "data/t.csv", "source"), []
    assert [bool(pictures.content_of(table, cell, only_within=True)) for cell in cells] == [True, False, False, False]
    for name, level in (("data/a.png", 0), ("data/a.png", 9), ("private.png", 9)):
        (tmp_path / name).write_bytes(saved(Image.new("L", (4, 4), level)))
        marks += picture_marks(table, ["image"])
    assert len(set(marks)) == 3 and picture_marks(table, ["image"]) == marks[-1:]
