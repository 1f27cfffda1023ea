"""The batched programs that an accelerator runs: they lower for it, and give the same answers."""

import jax
import pandas as pd
import pytest

from popest_jax import register
from popest_jax.inference import blb, partitioned
from popest_jax.register.fitting import tallies

OPTIONS = {"select": "none", "interval": "blb", "subsets": 4}


@pytest.fixture(scope="module")
def batched(small):
    """A fit that takes the CPU for an accelerator, and the last call of each batched program in it."""
    calls = {}

    def spying(program, static):
        def spy(*arguments):
            calls[arguments[0]] = program, arguments[:static], jax.device_get(arguments[static:])
            return program(*arguments)

        return spy

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partitioned, "platform", lambda: "gpu")
        patch.setattr(partitioned, "_MOST_TOGETHER", 32)
        patch.setattr(partitioned, "in_batches", spying(partitioned.in_batches, 3))
        patch.setattr(blb, "fit_resamples", spying(blb.fit_resamples, 2))
        return register.fit(small.data, small.spec, **OPTIONS), calls


def test_batches_give_the_same_answers(small, batched):
    result, one_by_one = batched[0], register.fit(small.data, small.spec, **OPTIONS)
    pd.testing.assert_frame_equal(result.summary(), one_by_one.summary(), rtol=1e-5, atol=1e-6)
    for name in ("population", "flows"):
        pd.testing.assert_frame_equal(result.tables[name], one_by_one.tables[name], rtol=1e-5)


@pytest.mark.parametrize(("platform", "precision"), [("cuda", 64), ("cuda", 32), ("tpu", 32)])
def test_resamples_count_draws_and_differences_lower_whole(batched, platform, precision):
    calls = batched[1]
    assert len(calls) == 3 and tallies.hidden_counts in calls
    with jax.enable_x64(precision == 64):
        for program, static, arguments in calls.values():
            assert static[-1] > 1
            lowered = program.trace(*static, *jax.device_put(arguments)).lower(lowering_platforms=(platform,))
            module = lowered.as_text()
            assert "callback" not in module
            assert ("f64>" in module) == (precision == 64)
