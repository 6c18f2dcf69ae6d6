import pytest

from embryodb.core.errors import EmbryoDBError
from embryodb.formats.units import micrometres, minutes, parse_minutes


def test_units_are_free_text():
    assert {
        micrometres(unit) for unit in ("µm", "μm", "um", "Microns", "(micrometer)", "\\u00B5m", "?m")
    } == {1}
    assert [micrometres(unit) for unit in ("nm", "mm", "pixels", "", None)] == [0.001, 1000, None, None, None]
    assert [minutes(unit) for unit in ("sec", "s", "Minutes", "hours", "frames")] == [
        1 / 60,
        1 / 60,
        1,
        60,
        None,
    ]


@pytest.mark.parametrize(
    "time", [90, "90", "90 min", "1.5h", "1,5 H", "1h30min", "1 h 30", "5400s", "1:30:00"]
)
def test_a_time_may_be_written_in_many_ways(time):
    assert parse_minutes(time, "--stage") == pytest.approx(90)


@pytest.mark.parametrize("time", ["", "L1", "16 um", "1:30", "nan", "1-2h", "1,200"])
def test_what_is_no_time_is_refused(time):
    with pytest.raises(EmbryoDBError, match=r"--stage.*(not a time|two ways)"):
        parse_minutes(time, "--stage")
