"""How a kernel tells the host of a bad index, at the price of one wait and no copy.

It stores a 1 in pinned memory, which a GPU can write directly. A call does not return before it
has heard, so a thread can use the same memory for every call.
"""

import ctypes
import threading
from collections.abc import Callable

import torch

from labkit._runtime import driver, simulated


class Alarm:
    """For a bad index, a kernel sets `bell` for the host, and `flag` for the kernels after it.

    This kind is for where nothing may wait, as in a CUDA graph. Both are one tensor on the GPU.
    """

    def __init__(self, device: torch.device) -> None:
        self.bell = self.flag = torch.zeros(1, dtype=torch.int32, device=device)

    def settled(self) -> None:
        """Say that no kernel queued from now on will ring, so the host need not wait for those."""


class HostAlarm(Alarm):
    """The kind that the host waits for. It serves one thread's calls on one stream."""

    def __init__(self, device: int) -> None:
        super().__init__(torch.device("cuda", device))
        self.bell = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self.addresses = self.bell.data_ptr(), self.flag.data_ptr()
        self._rung = ctypes.c_int32.from_address(self.addresses[0])
        self._waiter = driver.Waiter(device)
        self._silent = True  # not after a bad index, nor after a call that was interrupted

    def arm(self) -> None:
        if not self._silent:
            self.flag.zero_()
            self._waiter.mark()
            self._waiter.wait()
            self._rung.value = 0
        self._silent = False

    def settled(self) -> None:
        self._waiter.mark()

    def rang(self) -> bool:
        self._waiter.wait()
        self._silent = not self._rung.value
        return not self._silent


class _Kept(threading.local):
    def __init__(self) -> None:
        self.alarms: dict[tuple[int, int], HostAlarm] = {}


kept = _Kept()


def host_alarm(device: int) -> HostAlarm:
    """This thread's alarm for a GPU's current stream, armed."""
    key = device, driver.current_stream(device)
    if not (alarm := kept.alarms.get(key)):
        with torch.inference_mode(False):  # or it could be cleared only in that mode
            alarm = kept.alarms[key] = HostAlarm(device)
    alarm.arm()
    return alarm


def start(
    mode: str, like: torch.Tensor, on_gpu: bool, on_host: Callable[[], None], problem: str
) -> tuple[Alarm | None, Callable[[], None]]:
    """Begin a check of indices: at once by `on_host`, unless they are `on_gpu`.

    Gives an alarm for the kernels, if they need one, and a function to call once they are queued.
    """
    if mode == "none":
        return None, nothing
    if not on_gpu:
        on_host()
        return None, nothing
    if mode == "assert" or torch.cuda.is_current_stream_capturing():
        alarm = Alarm(like.device)
        return alarm, lambda: torch._assert_async(alarm.bell == 0, f"labkit: {problem}")
    with torch._C.DisableTorchFunction():  # or a stand-in GPU would pass for a real one
        nothing_to_wait_for = simulated.takes(like)
    if nothing_to_wait_for:
        on_host()
        return None, nothing
    heard = host_alarm(like.get_device())
    return heard, lambda: on_host() if heard.rang() else None  # it raises, with the details


def nothing() -> None:
    """What is left to do when indices are not checked, or have been already."""
