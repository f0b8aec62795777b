import pytest

from tools import mutate
from tools.equivalent_mutants import EQUIVALENT

MUTANTS, QUICK = mutate.mutants(), mutate.sample(20, seed=0)


@pytest.mark.parametrize(
    "mutant",
    [
        pytest.param(each, marks=() if each in QUICK else (pytest.mark.sweep, pytest.mark.broad))
        for each in MUTANTS
    ],
    ids=lambda mutant: f"{mutant.task}, {mutant.label}",
)
def test_a_mutant_fails_unless_it_is_listed_as_equivalent(mutant):
    verdict = mutate.exercises()[mutant.task].check(mutant.answer())
    assert verdict.passed == bool(mutant.why_equivalent()), verdict
    assert verdict.cause not in ("unsolved", "signature")


def test_every_task_has_mutants_and_every_listed_one_exists():
    assert {mutant.task for mutant in MUTANTS} == mutate.exercises().keys()
    assert sum(bool(m.why_equivalent()) for m in MUTANTS) == sum(map(len, EQUIVALENT.values()))
