"""What is said of a table that is stacked of many parts does not grow with their number."""

import pytest

from dshift.data.files.location import Location
from dshift.data.tables.inputs import open_table
from dshift.data.tables.stacked import StackedTable
from dshift.errors import InputError


def csv_parts(folder, texts):
    files = [folder / f"night-{number:02}.csv" for number in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text)
    return [open_table(file, "source") for file in files]


def test_a_stack_names_few_parts_in_full_and_many_by_the_first_and_the_last(tmp_path):
    parts = csv_parts(tmp_path, ["a,b\n1,2\n"] * 30)
    assert StackedTable(parts[:2]).name == f"{parts[0].name} + {parts[1].name}"
    assert StackedTable(parts).name == f"{tmp_path}/night-00.csv + … + {tmp_path}/night-29.csv (30 tables)"


def test_notices_that_many_parts_share_are_counted_and_a_rare_one_is_kept(tmp_path):
    parts = csv_parts(tmp_path, ["a,b\n1,2\n" + ",\n" * (number + 1) + "3,4\n" for number in range(30)])
    staged = [part.stage(Location.of(tmp_path) / str(number)) for number, part in enumerate(parts)]
    staged[12].notices += ("Something else is amiss.",)
    for stack in (StackedTable(staged), StackedTable(parts).with_parts(staged)):
        shared, rare = stack.notices
        assert "night-29.csv have only empty cells" in shared and "29 more" in shared
        assert rare == "Something else is amiss."


def test_the_part_that_writes_its_numbers_differently_is_named_among_many(tmp_path):
    texts = ["a,b\n1.5,2.5\n"] * 30
    texts[12] = "a;b\n1,5;2,5\n"
    with pytest.raises(InputError, match=r"night-12\.csv write their numbers differently") as raised:
        StackedTable(csv_parts(tmp_path, texts))
    assert str(raised.value).count("night-") == 2
