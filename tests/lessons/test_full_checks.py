"""A task gives an answer the verdict that `labkit.check` would."""

import resource

import pytest

import labkit
from labkit.tasks import catalogue
from tools.cells import defined, solution_code

TASKS = {name: task for tasks in catalogue.tasks().values() for name, task in tasks.items()}
LAUNCH = "    double_rows[grid](x, out, columns, x.stride(0), x.stride(1), BLOCK=512)"
TUNED = "@triton.autotune([triton.Config({'BLOCK': n}) for n in (%s)], key=[])\n@triton.jit"


def check(name, *edits):
    code = solution_code(TASKS[name])
    for old, new in edits:
        assert old in code
        code = code.replace(old, new)
    return TASKS[name].check(defined(code, labkit=labkit)[name])


def autotuned_doubled(blocks, *edits):
    grid = "lambda meta: (rows, triton.cdiv(columns, meta['BLOCK']))"
    tuning = ("@triton.jit", TUNED % blocks), (", BLOCK=512", "")
    return check("doubled", *tuning, ("rows, triton.cdiv(columns, 512)", grid), *edits)


def test_adding_to_an_empty_tensor_names_the_line_that_made_it():
    lines = solution_code(TASKS["bias_gradient"]).splitlines()
    number = next(number for number, line in enumerate(lines, 1) if "new_zeros" in line)
    verdict = check("bias_gradient", ("new_zeros", "new_empty"))
    assert verdict.cause == "wrong", verdict
    assert f"torch.new_empty at line {number}" in verdict.message


@pytest.mark.parametrize("session", ["simulate", "check"])
def test_a_launcher_may_open_a_simulation_of_its_own(session):
    verdict = check("doubled", (LAUNCH, f"    with labkit.{session}():\n    {LAUNCH}"))
    assert verdict.efficient, verdict


def test_a_launcher_cannot_hide_an_error_by_catching_it():
    caught = f"    try:\n    {LAUNCH}\n    except Exception:\n        out = 2 * x"
    verdict = check("doubled", (LAUNCH, caught), ("2 * x, mask=c < columns", "2 * x"))
    assert verdict.cause == "out of bounds", verdict


def test_a_launchers_inputs_are_on_the_gpu():
    assert check("doubled", (LAUNCH, f"    assert x.is_cuda and out.is_cuda\n{LAUNCH}")).efficient


@pytest.mark.broad
def test_the_key_is_read_from_a_launcher_that_wants_a_gpu_and_opens_a_simulation():
    launch = "    magnitude_kernel[grid]"
    opening = "    assert x.is_cuda\n    with labkit.simulate():\n    "
    verdict = check("column_magnitude", (launch, opening + launch))
    assert verdict.efficient, verdict


@pytest.mark.parametrize(
    ("name", "old", "new", "argument"),
    [
        ("doubled", "x.new_empty(rows, columns)", "torch.empty(rows, columns)", "out_ptr"),
        ("sums_to_the_end", "x.new_empty(tiles)", "torch.empty(tiles)", "sums_ptr"),
    ],
)
def test_a_tensor_made_with_no_device_fails(name, old, new, argument):
    verdict = check(name, (old, new))
    assert not verdict and f"{argument} on the CPU" in verdict.message, verdict


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("2 * x, mask=c < columns", "2 * x, mask=(c < columns) | (BLOCK == 256)", "out of bounds"),
        ("2 * x", "2 * x + (BLOCK == 256) * (columns == 5000)", "wrong"),
    ],
)
def test_every_configuration_meets_every_trial(old, new, cause):
    verdict = autotuned_doubled("512, 256", (old, new))
    assert verdict.cause == cause and "BLOCK=256" in verdict.message, verdict


def test_a_configuration_that_does_not_compile_is_passed_over():
    refusal = ("    row, c =", "    tl.static_assert(BLOCK > 8)\n    row, c =")
    verdict = autotuned_doubled("8, 512", refusal)
    assert verdict.efficient, verdict


@pytest.mark.broad
def test_tuning_never_copies_a_vast_table():
    grid = "lambda meta: [triton.cdiv(side, meta['BLOCK']) for side in x.shape]"
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    verdict = check(
        "turned",
        ("@triton.jit", TUNED % "64, 32"),
        (", BLOCK=64", ""),
        ("triton.cdiv(rows, 64), triton.cdiv(columns, 64)", grid),
    )
    assert verdict.efficient, verdict
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**19  # KiB
