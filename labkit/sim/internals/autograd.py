"""Where autograd stands: enough to tell that a tensor was saved before a kernel wrote to it."""

import sys
import traceback
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from labkit.sim.internals.tensors import tensors_in


class Position(NamedTuple):
    nodes: int  # autograd numbers its nodes, and those below this have saved their tensors
    running: tuple[int, int] | None  # in a backward pass: its number, and the running node's


def position() -> Position:
    nodes = torch._C._autograd._get_sequence_nr()
    if not torch._C._is_fwd_grad_enabled():  # this is a `Function.forward`, which saves at its end
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        values = (v for f in frames if f.f_code.co_name == "forward" for v in f.f_locals.values())
        own: list[Any] = [value for value in values if isinstance(value, BackwardCFunction)]
        nodes = min((node._sequence_nr() for node in own), default=nodes - 1)
    return Position(nodes, _running())


def _running() -> tuple[int, int] | None:
    node: Any = torch._C._current_autograd_node()
    return node and (torch._C._current_graph_task_id(), node._sequence_nr())


def saver_of(storage: object, before: Position) -> str | None:
    """The name of the backward node that is running, if it had saved `storage` by then."""
    node: Any = torch._C._current_autograd_node()
    if node is None or node._sequence_nr() >= before.nodes or before.running == _running():
        return None
    slots = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    saved = [each.data for slot in slots for each in (slot if isinstance(slot, tuple) else [slot])]
    found = any(tensor.untyped_storage() is storage for tensor in tensors_in(saved))
    return node.name() if found else None


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0
