"""Which of a kernel's arguments any program could write through, on any of its branches."""

import re
from collections import defaultdict
from collections.abc import Iterable

_NAME = re.compile(r"%([\w.$-]+)")
_WRITING = re.compile(
    r"\btt\.(store|atomic_\w+|descriptor_(store|reduce|scatter)|elementwise_inline_asm|call)\b"
)
_LOADING = re.compile(r"\btt\.(load|atomic_\w+|descriptor_(load|gather))\b")
# Values that go these ways are not followed: into a block by a jump, or through an integer.
_UNFOLLOWED = re.compile(r"\bcf\.\w+ .*\^\w+\(|\btt\.int_to_ptr")


def only_read(ttir: str, names: Iterable[str]) -> set[str]:
    """Those of the arguments' `names` from which no value leads to an operation that may write.

    A loop or a branch is taken to mix all the values that it carries, which errs on the safe side.
    """
    header = re.search(r"tt\.func public.*", ttir)
    if not header or _UNFOLLOWED.search(ttir):
        return set()
    # A value goes by the number of the line that defines it, and an argument by its name.
    values: dict[str, object] = {}
    sources: dict[object, set[object]] = defaultdict(set)
    written: set[object] = set()
    enclosing: dict[int, int] = {}  # by indentation: the line of the latest loop or branch
    for number, line in enumerate(ttir[header.end() :].splitlines()):
        depth, text = len(line) - len(line.lstrip()), line.lstrip()
        if text.startswith("^"):  # the arguments of a block, such as a `while` loop's body
            values |= dict.fromkeys(_NAME.findall(text), enclosing.get(depth))
            continue
        defined = re.findall(r"%([\w.$-]+)(?::\d+)?(?=(?:, %[\w.$-]+)* = )", text)
        used = [values.get(name, name) for name in _NAME.findall(text) if name not in defined]
        values |= dict.fromkeys(defined, number)
        if _WRITING.search(text):
            written.update(used[:1] if text.startswith("tt.store") else used)
        if re.search(r"\bscf\.(for|while|if)\b", text):
            enclosing[depth] = number
        if text.startswith(("scf.yield", "scf.condition")):
            sources[enclosing[depth - 2]].update(used)
        elif not _LOADING.search(text):
            sources[number].update(used)
    frontier = set(written)
    while frontier := {source for value in frontier for source in sources[value]} - written:
        written |= frontier
    return (set(names) & set(_NAME.findall(header[0]))) - written
