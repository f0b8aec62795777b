"""labkit.dropin.install(), and the package that it makes importable."""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch.testing import assert_close

from labkit.bench.suites.conv1d import peers
from labkit.dropin import causal_conv1d_fn, causal_conv1d_update, install

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    """Hides the package and the models that other tests have imported, and undoes `install`."""

    def loaded(*prefixes):
        return [name for name in sys.modules if name.startswith(prefixes)]

    path = [entry for entry in sys.path if not Path(entry, "causal_conv1d").is_dir()]
    monkeypatch.setattr(sys, "path", path)
    for name in loaded("causal_conv1d", "transformers.models."):
        monkeypatch.delitem(sys.modules, name)
    yield
    for name in loaded("causal_conv1d"):
        del sys.modules[name]


def test_it_is_found_in_every_way_and_a_second_call_does_nothing():
    install()
    path = list(sys.path)
    install()
    assert importlib.util.find_spec("causal_conv1d.cpp_functions")
    install()
    assert sys.path == path
    package = sys.modules["causal_conv1d"]
    assert package.causal_conv1d_fn is causal_conv1d_fn
    assert package.causal_conv1d_update is causal_conv1d_update
    for name in ("causal_conv1d", "causal-conv1d"):
        assert importlib.metadata.version(name) == package.__version__ == "1.7.0"
    assert importlib.metadata.packages_distributions()["causal_conv1d"] == ["causal_conv1d"]
    with pytest.raises(ImportError, match="has taken the place"):
        peers.cuda_package()


@pytest.fixture
def real_package(tmp_path):
    (tmp_path / "causal_conv1d").mkdir()
    (tmp_path / "causal_conv1d/__init__.py").touch()
    sys.path.insert(0, str(tmp_path))


def test_it_takes_the_place_of_the_real_package_and_says_so(real_package):
    with pytest.warns(UserWarning, match="is installed, at .* now gives labkit's instead"):
        install()
    assert importlib.import_module("causal_conv1d").causal_conv1d_fn is causal_conv1d_fn


def test_it_changes_nothing_once_the_real_package_is_imported(real_package):
    real, path = importlib.import_module("causal_conv1d"), list(sys.path)
    with pytest.raises(RuntimeError, match="already imported"):
        install()
    assert sys.modules["causal_conv1d"] is real and sys.path == path


def test_it_names_the_modules_that_looked_too_early(monkeypatch):
    for name, names in {
        "my_model": {"causal_conv1d_fn": None},
        "has_its_own": {"causal_conv1d_fn": print},
        "transformers.models.new": {"causal_conv1d_fn": print},
        "transformers.models.not_yet": {"_causal_conv1d_cache": None},
        "transformers.models.lazy": {"_causal_conv1d_cache": (None, None)},
    }.items():
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(names)
    early = "my_model, transformers.models.new, transformers.models.lazy"
    with pytest.warns(UserWarning, match=f"too early, and will not use labkit: {early}. Call"):
        install()


def test_the_submodules_functions_agree_with_their_references(device):
    install()
    from causal_conv1d import causal_conv1d_interface as interface
    from causal_conv1d import causal_conv1d_varlen as varlen
    from causal_conv1d import cpp_functions

    shapes = (2, 5, 6), (5, 3), (5,), (2, 5, 2), (2, 5, 4)
    x, weight, bias, state, ring = (torch.randn(shape, device=device) for shape in shapes)
    ids = torch.tensor([[0, 0, -1, 0, 1, 0], [3, 4, 3, 3, 3, -1]], device=device)
    assert_close(
        interface.CausalConv1dFn.apply(x, weight, bias, ids, state, False, None, "silu"),
        interface.causal_conv1d_ref(x, weight, bias, state, activation="silu", seq_idx=ids),
    )
    assert_close(
        interface.causal_conv1d_fn(x, weight, return_final_states=True),
        interface.causal_conv1d_ref(x, weight, return_final_states=True),
    )
    for seen in (None, torch.tensor([1, 6], device=device)):
        expected_ring = ring.clone()
        y = cpp_functions.causal_conv1d_update_function(x, ring, weight, bias, True, seen, None)
        assert_close(
            y, interface.causal_conv1d_update_ref(x, expected_ring, weight, bias, "silu", seen)
        )
        assert torch.equal(ring, expected_ring)
    packed = x[0].T, torch.tensor([0, 1, 1, 6], device=device), 3
    assert torch.equal(
        varlen.causal_conv1d_varlen_states(*packed), varlen.causal_conv1d_varlen_states_ref(*packed)
    )


@pytest.mark.broad
def test_transformers_finds_it_though_it_has_looked_before(in_child):
    pytest.importorskip("transformers")
    result = in_child(
        """
        import torch, labkit
        from transformers.utils.import_utils import is_causal_conv1d_available
        torch.cuda.is_available = lambda: True
        is_causal_conv1d_available()
        labkit.dropin.install()
        assert is_causal_conv1d_available()
        """
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.broad
def test_the_example():
    pytest.importorskip("transformers")
    command = [sys.executable, Path(__file__).parents[1] / "examples/switch_to_labkit.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "called labkit's causal_conv1d_fn and causal_conv1d_update" in result.stdout
