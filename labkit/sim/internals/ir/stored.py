"""Keeps each lowered kernel in Triton's cache, so that a new process need not compile it again."""

import hashlib
import pickle
import zlib
from pathlib import Path
from typing import Any

from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import make_backend
from triton.runtime.cache import get_cache_key, get_cache_manager

from labkit.sim.internals.ir import lowering

_FILE = "labkit-lowered.pickle.z"
_LOWERING = Path(lowering.__file__).read_text(encoding="utf-8")  # a change to it outdates them all


def lower(source: Any, target: Any, options: Any, assemble: bool) -> lowering.Lowered:
    key = get_cache_key(source, make_backend(target), options, get_cache_invalidating_env_vars())
    folder = get_cache_manager(hashlib.sha256(f"{key}{assemble}{_LOWERING}".encode()).hexdigest())
    if not knobs.compilation.always_compile and (path := folder.get_file(_FILE)):
        lowered: lowering.Lowered = pickle.loads(zlib.decompress(Path(path).read_bytes()))
    else:
        lowered = lowering.lower(source, target, options, assemble)
        folder.put(zlib.compress(pickle.dumps(lowered), level=1), _FILE)
    return lowered
