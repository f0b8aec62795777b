"""Holds the estimate to what was measured on GPUs, and its constants to the microbenchmarks."""

import json

import pytest

import labkit
from labkit.sim.cards import card_of
from labkit.sim.estimating.result import ERRORS
from labkit.sim.profile.limits import times
from labkit.sim.rates import rates_of
from tools.estimates import accuracy, constants
from tools.estimates.kernels import CASES


def test_the_error_on_held_out_kernels_stays_within_its_bounds():
    error = accuracy.error("H100", held_out=True)
    assert (error.kernels, error.settings) == (16, 224)
    assert error.median <= 1.15 and error.within_quarter >= 0.75 and error.within_twice >= 0.95
    assert error.good_choices >= 0.9 * error.kernels


def test_an_estimate_states_the_error_that_was_measured():
    errors = {card: accuracy.error(card, held_out=True) for card in accuracy.CARDS}
    stated = {card: (round(e.median, 2), round(e.within_quarter, 2)) for card, e in errors.items()}
    assert stated == ERRORS


def test_each_measured_constant_follows_from_the_microbenchmarks():
    recording = json.loads((accuracy.RECORDINGS / "microbenchmarks.json").read_text())
    rates = rates_of(card_of("H100"))
    derived = constants.derive(recording, card_of("H100"))
    assert derived.keys() == rates._field_defaults.keys() - {"link_bytes"}
    assert {name: getattr(rates, name) for name in derived} == pytest.approx(derived, rel=0.12)


# The recorded work is that of one Triton, and another's code may well be a little quicker.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("rope", "matvec") else pytest.mark.broad)
        for name in ("rope", "matvec", "waves", "take", "cumsum", "linear_silu", "causal_attention")
    ],
)
def test_a_fresh_sample_gives_what_the_recorded_work_does(name):
    case, position = CASES[name], 5
    inputs = case.inputs("cpu")
    fresh = labkit.estimate(lambda: case.launch(*inputs, **case.settings[position]))
    recorded, _ = times(accuracy.recorded_work()[name][position], card_of("H100"))
    assert fresh.microseconds == pytest.approx(recorded, rel=0.15)
