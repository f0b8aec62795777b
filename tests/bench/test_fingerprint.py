import importlib.util
import itertools

import pytest

import labkit
from labkit.bench.fingerprint import fingerprint
from labkit.lessons._peers import backward, calling

SOURCE = '''
import triton
import triton.language as tl

import labkit.language as ll

STEP, UNUSED = tl.constexpr(2), 5

@triton.jit
def helper(x):
    return x + STEP

@triton.jit
def kernel(x_ptr):
    """Adds."""
    tl.store(x_ptr, helper(tl.load(x_ptr)))  # in place

def _choose(n):
    if n < 0:
        raise ValueError("negative")
    return 128

def launch(x):
    print("launching")
    kernel[(_choose(len(x)),)](x)
'''
_numbers = itertools.count()


def digest(tmp_path, source):
    path = tmp_path / f"module{next(_numbers)}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(f"labkit.{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return fingerprint(module.launch)


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("x + STEP", "x - STEP", True),
        ("constexpr(2)", "constexpr(3)", True),
        ("tl.store", "ll.store", True),
        ("return 128", "return 256", True),
        ("Adds.", "Adds two.", False),
        ("# in place", "", False),
        ("def helper(x):", "def helper(\n    x: tl.tensor,\n) -> tl.tensor:", False),
        ('"negative"', '"below zero"', False),
        ("launching", "starting", False),
        ("), 5", "), 6", False),
    ],
)
def test_only_a_change_to_kernels_or_block_sizes_makes_a_recording_stale(tmp_path, old, new, stale):
    assert old in SOURCE
    assert (digest(tmp_path, SOURCE) != digest(tmp_path, SOURCE.replace(old, new))) == stale


def test_a_backward_counts_only_where_it_is_timed():
    forward = calling(labkit.causal_conv1d)
    assert fingerprint(lambda: None) != fingerprint(forward) != fingerprint(backward(forward))
