"""Source listings, tables and expected errors, as notebook output."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from labkit._tables import as_markdown
from labkit.sim import Compiled, KernelError, Launch, Trace
from labkit.ui.footprint import last_launch


@dataclass(frozen=True)
class Markdown:
    text: str

    def _repr_markdown_(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.text


def source_text(function: Any) -> str:
    """The source of a function or kernel, without the comments that steer the formatter."""
    while hasattr(function, "fn"):
        function = function.fn
    return textwrap.dedent(inspect.getsource(function)).replace("  # fmt: skip", "").rstrip()


def source(*functions: Any) -> Markdown:
    """Show the source of functions or kernels, highlighted."""
    listing = "\n\n\n".join(map(source_text, functions))
    # Of a kernel's annotations only `tl.constexpr` means anything to Triton.
    listing = re.sub(r": tl\.(tensor|tuple)\b| -> (None|tl\.tensor|tl\.tuple)(?=:)", "", listing)
    return Markdown(f"```python\n{listing}\n```")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> Markdown:
    """A table, with any `note` under it in small print."""
    return with_note(as_markdown(header, rows), note)


def with_note(text: str, note: str) -> Markdown:
    return Markdown(f"{text}\n\n<small>{note}</small>" if note else text)


def counts(launches: Trace | Launch | Mapping[str, Launch]) -> Markdown:
    """Bytes, 32-byte sectors and atomic conflicts: by argument for one launch, or by launch."""
    if isinstance(launches, Mapping):
        rows = {name: launch.counts() for name, launch in launches.items()}
    else:
        launch = last_launch(launches)
        names = dict.fromkeys(access.argument for access in launch.accesses)
        rows = {f"`{name}`": launch.counts(name) for name in names} | {"all": launch.counts()}
    header = ["bytes loaded", "bytes stored", "sectors loaded", "sectors stored"]
    if any(row.atomics for row in rows.values()):
        header += ["atomics", "atomic conflicts", "most on one address"]
    return table(["", *header], [(name, *row[: len(header)]) for name, row in rows.items()])


def instructions(kernels: Mapping[str, Compiled], *, loop: bool = False) -> Markdown:
    """Count the machine instructions that rearrange values: in all, or in the longest loop."""
    columns = {
        "selects": "SEL FSEL",
        "shuffles": "SHFL",
        "shared-memory accesses": "LDS STS LDSM STSM",
        "barriers": "BAR",
    }
    rows = []
    for name, compiled in kernels.items():
        found = compiled.opcodes(loop=loop)
        rows.append([name, *(sum(found[op] for op in ops.split()) for ops in columns.values())])
    return table(["", *columns], rows)


def describe(error: BaseException) -> str:
    """An error from the simulator or the compiler, cut down to its line and its reason."""
    if isinstance(error, KernelError) or not hasattr(error, "node"):
        return f"{type(error).__name__}: {error}"
    # One error per nested call: the first has the reader's line, and the last has the reason.
    line = ""
    if getattr(error, "src", None) and hasattr(error.node, "lineno"):
        whole = error.src.splitlines()[error.node.lineno - 1]  # type: ignore[attr-defined]
        indent = len(whole) - len(whole.lstrip())
        line = f"\n    {whole.strip()}\n    {' ' * (error.node.col_offset - indent)}^"
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    reason = getattr(cause, "error_message", None) or f"{type(cause).__name__}: {cause}"
    reason = re.sub(r" object at 0x[0-9a-f]+", "", reason)
    return f"{type(error).__name__}:{line}\n{reason.removesuffix(': ')}"


@contextmanager
def fails(kind: type[BaseException] = Exception, at: str = "") -> Iterator[None]:
    """Expect an error whose description contains `at`. Print it, and let the notebook go on."""
    try:
        yield
    except kind as error:
        description = describe(error)
        if at not in description:
            raise
        print(description)
    else:
        print("No error this time: what this cell was meant to show is mended.")
