import subprocess
import sys
import textwrap

import pytest
import torch

ARCHS = ("sm_90", *(pytest.param(arch, marks=pytest.mark.broad) for arch in ("sm_80", "sm_120")))


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::labkit.KernelWarning")
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")
    config.addinivalue_line("markers", "broad: runs in `make test-all`, and not in `make test`")
    config.addinivalue_line("markers", "sweep: all its cases but the first are broad")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    sampled = set()
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("broad"):
            if item.function in sampled:
                item.add_marker(pytest.mark.broad)
            sampled.add(item.function)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    torch.manual_seed(0)


def pytest_runtest_teardown():
    torch.cuda.empty_cache()  # several processes may share the GPU, and some tests take gigabytes


@pytest.fixture
def device():
    """The GPU when there is one. Otherwise kernels run in the simulator."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=ARCHS)
def arch(request):
    return request.param


@pytest.fixture
def in_child():
    """Runs code in a new process: for imports, and for faults that would poison the GPU."""

    def run(code):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    return run


@pytest.fixture
def failing_step(in_child):
    """Runs a decoding step on the GPU, then again after a mistake. Gives what it then printed."""

    def run(call, mistake, how):
        result = in_child(
            f"""
            import torch, labkit
            x, ring, weight = (torch.ones(s).cuda() for s in [(2, 1, 4), (3, 2, 4), (4, 3)])
            pos, slots = torch.tensor([0, 7]).cuda(), torch.tensor([2, 0]).cuda()
            step = lambda: {call}
            if "{how}" == "compiled":
                step = torch.compile(step, fullgraph=True)
            step()
            if "{how}" == "graph":
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    step()
                step = graph.replay
            step(), torch.cuda.synchronize(), print("well so far", flush=True)
            {mistake}
            step(), torch.cuda.synchronize()
            """
        )
        assert "well so far" in result.stdout and "device-side assert" in result.stderr, result
        return result.stdout + result.stderr

    return run


class GpuMemory:
    """Bytes asked for. What the allocator hands out is more, by whatever earlier tests left it."""

    def start(self):
        torch.cuda.reset_peak_memory_stats()
        self.before = self.asked("current")

    def asked(self, which):
        return torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]

    def peak(self):
        """The most that was held since `start`, beyond what was held then."""
        return self.asked("peak") - self.before

    def scratch(self):
        """How much of that peak has been freed again."""
        return self.asked("peak") - self.asked("current")


@pytest.fixture
def gpu_memory():
    return GpuMemory()
