"""One call of a `@triton.autotune` kernel, taken apart so that each step can be run alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

__tracebackhide__ = True  # pytest is to show the program's own lines


class TunedCall:
    def __init__(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tuner, self.name = tuner, str(tuner.base_fn.__name__)
        self._args, self._kwargs = args, kwargs
        positional = dict(zip(tuner.arg_names, args, strict=False))
        self.arguments = positional | kwargs
        self.is_timed = len(tuner.configs) > 1 and not kwargs.get("warmup")  # as Triton decides
        tuner.nargs = positional
        try:
            self.configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        finally:
            tuner.nargs = None

    @property
    def key(self) -> tuple[Any, ...]:
        """Triton times the configurations only once for each key."""
        named = {k: self.arguments[k] for k in self.tuner.arg_names if k in self.arguments}
        dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
        return self.tuner, *(named[name] for name in self.tuner.keys if name in named), *dtypes

    def slip(self) -> str | None:
        """Why Triton would fail on this call, where its own words would not say."""
        if twice := [name for name in self.configs[0].all_kwargs() if name in self._kwargs]:
            return f"{self.name} is given {twice[0]}, which @triton.autotune sets. Leave it out."
        undone = [*self.tuner.restore_value, *self.tuner.reset_to_zero]
        if self.is_timed and not self.tuner.user_defined_pre_hook:
            for name in (each for each in undone if each not in self.tuner.arg_names):
                return f"@triton.autotune names {name!r}, which is no argument of {self.name}."
        return None

    def run(self, config: Any) -> Any:
        """The launch whose results the caller gets."""
        self.tuner.best_config = config
        self.prepare(config)
        return self._launch(config)

    def prepare(self, config: Any) -> None:
        """Call a configuration's own hook, which may set the block shapes of descriptors."""
        if config.pre_hook is not None:
            config.pre_hook(self.arguments | config.all_kwargs())

    @contextmanager
    def trial(self, config: Any) -> Iterator[None]:
        """A launch that Triton would time. Inside the block, `restore_value` has not acted yet."""
        named = self.arguments | config.all_kwargs()
        self.prepare(config)
        self.tuner.pre_hook(named)
        try:
            self._launch(config)
        except Exception as error:
            self.tuner.post_hook(named, exception=error)
            raise
        yield
        self.tuner.post_hook(named, exception=None)

    def first_launch(self) -> Any:
        """That of the first configuration, with none of its hooks."""
        return self._launch(self.configs[0])

    def reset(self, config: Any) -> None:
        """What Triton does between its last trial and `run`."""
        self.tuner.pre_hook(self.arguments | config.all_kwargs(), reset_only=True)

    def _launch(self, config: Any) -> Any:
        return self.tuner.fn.run(*self._args, **self._kwargs, **config.all_kwargs())


def describe(config: Any) -> str:
    options = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in options.items())
