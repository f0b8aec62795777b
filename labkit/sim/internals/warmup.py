"""What a launch, or `kernel.warmup(...)`, returns inside a simulation."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from labkit.sim.compiled import compile


class WarmedUp:
    """Takes the place of Triton's `CompiledKernel`, which launchers ask about and then launch.

    Launches are simulated. Any other question is answered by compiling for the simulated GPU.
    """

    def __init__(self, kernel: Any, arguments: dict[str, Any], arch: str) -> None:
        self._function, self._arguments, self._arch = kernel, arguments, arch

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, stream: object = None) -> None:
            params = self._function.params
            if len(args) != len(params):
                raise TypeError(
                    f"a warmed-up {self._function.__name__} takes all {len(params)} arguments, "
                    f"constants included, but got {len(args)}"
                )
            # The constants were fixed by the warm-up, whatever is passed for them now.
            given = {p.name: arg for p, arg in zip(params, args, strict=True) if not p.is_constexpr}
            self._function[grid](**self._arguments | given)

        return launch

    def run(self, *args: Any) -> None:
        """Triton's launcher, which takes a grid and six handles before the kernel's arguments."""
        self[args[:3]](*args[9:])

    @cached_property
    def _compiled(self) -> Any:
        return compile(self._function, arch=self._arch, **self._arguments)

    @property
    def n_regs(self) -> int:
        return int(self._compiled.registers)

    @property
    def n_spills(self) -> int:
        return int(self._compiled.spills) // 4  # Triton counts words

    def _init_handles(self) -> None:
        """There is no GPU to load the code into."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._compiled.kernel, name)
