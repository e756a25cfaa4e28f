import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dshift
from dshift.kinds.dates import form_of, part_of, wall_times


def events(rows, start, days, seed):
    rng = np.random.default_rng(seed)
    when = pd.Timestamp(start) + pd.to_timedelta(rng.integers(days * 86400, size=rows), "s")
    return pd.DataFrame(
        {"when": when, "noise": rng.normal(size=rows), "label": (when.hour >= 17) ^ (when.weekday >= 5)}
    )


@pytest.mark.parametrize("form", [None, "%d/%m/%Y %H:%M"])
def test_the_hour_and_weekday_are_learned_and_hold_on_later_months(form):
    source, later = events(2000, "2024-01-01", 120, 0), events(1000, "2024-08-01", 90, 1)
    if form:
        source, later = (table.assign(when=table.when.dt.strftime(form)) for table in (source, later))
    model = dshift.ShiftClassifier(random_state=0).fit(source, "label")
    assert model.score(later, later.label) > 0.97
    assert any("when (season)" in warning for warning in model.result_["warnings"])
    with pytest.raises(ValueError, match="no column 'when'"):
        model.predict(later.drop(columns="when"))


def test_the_gap_between_two_dates_is_learned():
    table, days = events(1500, "2024-01-01", 300, 0), np.random.default_rng(1).integers(60, size=1500)
    table = table.assign(due=table.when + pd.to_timedelta(days, "D"), label=days > 20)
    assert dshift.ShiftClassifier().fit(table[:1000], "label").score(table[1000:], table.label[1000:]) > 0.97


@pytest.mark.parametrize("zone", [None, "Asia/Kolkata"])
def test_the_parts_equal_those_of_pandas(zone):
    when = events(300, "1965-01-01", 30_000, 0).when.dt.tz_localize(zone)
    for cells in (pa.array(when), pa.array(when.astype(str))):
        times = [wall_times(cells, form_of(cells))]
        assert (part_of("weekday", times) == when.dt.weekday).all()
        assert (np.floor(part_of("hour", times) + 1e-6) == when.dt.hour).all()
        assert (np.floor(part_of("season", times)) == when.dt.dayofyear - 1).all()


@pytest.mark.parametrize("cells", [["01/02/2024", "03/04/2024"], ["20240102", "20240103"], ["May", "June"]])
def test_what_is_not_plainly_a_date_is_not_guessed(cells):
    assert form_of(pa.array(cells)) is None
