"""Error flags, by which a kernel reports a bad index at the price of one wait and no copy.

The kernel stores a 1 in pinned host memory, which a GPU can write directly. A call does not return
before it has read the flag, so a thread can use the same memory for every call.
"""

import ctypes
import threading
from collections.abc import Callable

import torch

from labkit._runtime import driver, simulated


class Alarm:
    """Two error flags: `host_flag` for the host to read, and `device_flag` for later kernels.

    This class is for where the host may not wait, as in a CUDA graph. Both flags are then one
    tensor on the GPU, and a device assertion reads it.
    """

    def __init__(self, device: torch.device) -> None:
        self.host_flag = self.device_flag = torch.zeros(1, dtype=torch.int32, device=device)

    def mark_end_of_checks(self) -> None:
        """Say that no later kernel sets a flag, so the host need not wait for those."""


class HostAlarm(Alarm):
    """Error flags that the host waits for and reads. They serve one thread on one stream."""

    def __init__(self, device: int) -> None:
        super().__init__(torch.device("cuda", device))
        self.host_flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self.addresses = self.host_flag.data_ptr(), self.device_flag.data_ptr()
        self._host_value = ctypes.c_int32.from_address(self.addresses[0])
        self._waiter = driver.Waiter(device)
        self._is_clear = True  # not after a bad index, nor after a call that was interrupted

    def arm(self) -> None:
        """Clear the flags, unless they are known to be clear, before a kernel may set them."""
        if not self._is_clear:
            self.device_flag.zero_()
            self._waiter.mark()
            self._waiter.wait()
            self._host_value.value = 0
        self._is_clear = False

    def mark_end_of_checks(self) -> None:
        self._waiter.mark()

    def wait(self) -> bool:
        """Wait for the kernels that check indices, and say whether one has set the flag."""
        self._waiter.wait()
        self._is_clear = not self._host_value.value
        return not self._is_clear


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.alarms: dict[tuple[int, int], HostAlarm] = {}


per_thread = _PerThread()


def host_alarm(device: int) -> HostAlarm:
    """This thread's error flags for a GPU's current stream, cleared."""
    key = device, driver.current_stream(device)
    if not (alarm := per_thread.alarms.get(key)):
        with torch.inference_mode(False):  # or it could be cleared only in that mode
            alarm = per_thread.alarms[key] = HostAlarm(device)
    alarm.arm()
    return alarm


def start(
    mode: str, like: torch.Tensor, on_gpu: bool, on_host: Callable[[], None], problem: str
) -> tuple[Alarm | None, Callable[[], None]]:
    """Begin to check a call's indices, in a `mode` from `checks.index_mode`.

    `on_host()` raises for a bad index, and runs at once unless the indices are `on_gpu`. Returns
    error flags if a kernel must do the check, and a function to call once the kernels are queued.
    """
    if mode == "none":
        return None, nothing
    if not on_gpu:
        on_host()
        return None, nothing
    if mode == "assert" or torch.cuda.is_current_stream_capturing():
        alarm = Alarm(like.device)
        return alarm, lambda: torch._assert_async(alarm.host_flag == 0, f"labkit: {problem}")
    with torch._C.DisableTorchFunction():  # or a fake GPU would pass for a real one
        nothing_to_wait_for = simulated.takes(like)
    if nothing_to_wait_for:
        on_host()
        return None, nothing
    flags = host_alarm(like.get_device())
    return flags, lambda: on_host() if flags.wait() else None  # it raises, with the details


def nothing() -> None:
    """What is left to do when indices are not checked, or have been already."""
