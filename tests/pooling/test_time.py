"""The canonical clock."""

from dataclasses import replace

import numpy as np
import pytest

import embryodb
from embryodb.pooling.live import Options, pool_live
from embryodb.pooling.time import Timing
from embryodb.simulate import make_individual
from testbed.pooling_trials import store
from tests.toys import rows

DEGREES = {"cold": 14, "mild": 18, "warm": 24}


@pytest.fixture(scope="module")
def warmed(species):
    """Embryos that develop three times faster for each 10 °C, and at the species's own pace at 18 °C."""
    speeds = {name: 3 ** ((degrees - 18) / 10) for name, degrees in DEGREES.items()}
    return {
        name: make_individual(species, speed=speed, frame_minutes=3 / speed, time_jitter=0).lineage
        for name, speed in speeds.items()
    }


def rates(pooled):
    return [pooled.members[name].warp.rate for name in DEGREES]


@pytest.mark.parametrize("method", ["divisions", "temperature"])
@pytest.mark.parametrize("reference", [None, 24])
def test_time_is_stated_at_a_reference_temperature(warmed, method, reference):
    timings = {name: Timing(True, False, degrees) for name, degrees in DEGREES.items()}
    pooled = pool_live(warmed, timings, Options(method, reference))
    assert pooled.temperature_c == (reference or 18)
    assert rates(pooled) == pytest.approx(
        [3 ** ((own - (reference or 18)) / 10) for own in DEGREES.values()], rel=0.02
    )


def test_a_given_q10_sets_the_factors(warmed):
    timings = {name: Timing(True, False, degrees) for name, degrees in DEGREES.items()}
    assert rates(pool_live(warmed, timings, Options("temperature", 14, 2))) == pytest.approx([1, 2**0.4, 2])


def test_the_count_method_takes_the_ratio_of_cells_gained(warmed):
    pooled = pool_live(warmed, options=Options("count"))
    length = warmed["warm"].times[-1]
    gains = np.array([len(one.rows_at(np.abs(one.times - length).argmin())) - 16 for one in warmed.values()])
    assert rates(pooled) == pytest.approx(gains / gains.mean(), rel=0.1)


def test_without_temperatures_durations_are_averaged(warmed):
    assert pool_live(warmed).lineage.times[-1] == pytest.approx(
        np.mean([one.times[-1] for one in warmed.values()]), rel=0.02
    )


def test_only_calibrated_embryos_set_the_units(atlas, warmed):
    mild = warmed["mild"]
    dated = replace(mild, times=mild.times + 300)
    raw = replace(
        mild, times=mild.frames * 1.0, position=mild.position * 7, time_calibrated=False, space="unknown"
    )
    store(atlas, {"dated": dated, "raw": raw, "raw2": raw}, start_time={"dated": 300})
    query = """SELECT start_time, time_calibrated, space_calibrated, min(time), max(time), max(x ** 2 + y ** 2 + z ** 2)
        FROM specimens JOIN nuclei USING (specimen) WHERE specimen = ? GROUP BY ALL"""
    embryodb.pool(atlas)
    assert rows(atlas, query, "canonical")[0] == pytest.approx(rows(atlas, query, "dated")[0], rel=0.1)
    assert rows(atlas, query, "canonical")[0][3:5] == pytest.approx(dated.times[[0, -1]], abs=0.1)
    embryodb.pool(atlas, "raw", "raw2")
    assert rows(atlas, query, "canonical")[0][:5] == pytest.approx((None, False, False, 0, mild.frames[-1]))
