"""Makes a checkpoint's recomputation take the graph and the bucket of its first pass.

A checkpoint with `use_reentrant=False` calls its function again, and needs saved tensors of the
same shapes. But by then Dynamo may have a newer graph, and the ladder another bucket. So each call
in the first pass leaves a note, under the number of tensors that the checkpoint has saved so far.
"""

import inspect
import weakref
from typing import Any, NamedTuple

import torch
from torch.utils import checkpoint


class Note(NamedTuple):
    # What ran the forward graph.
    program: Any
    # The `Plan` that it ran by, if it was padded, and the true sizes.
    plan: Any = None
    true: Any = None


# For each checkpoint: by the count of saved tensors, and Dynamo's number for the function.
_notes: weakref.WeakKeyDictionary[Any, dict[tuple[int, Any], Note]] = weakref.WeakKeyDictionary()


def _variables_of_hook() -> Any:
    """PyTorch keeps the innermost checkpoint nowhere but in the closure of its hook."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != checkpoint.__name__:
        return {}
    return inspect.getclosurevars(hooks[0]).nonlocals


def note(function: Any, call: Note) -> None:
    """It is kept only in a checkpoint's first pass."""
    if (frame := _variables_of_hook().get("frame")) is not None:
        _notes.setdefault(frame, {})[len(frame.weak_holders), function] = call


def first_pass(function: Any) -> Note | None:
    """Of the call that is being recomputed, if any."""
    variables = _variables_of_hook()
    if "target_frame_ref" not in variables:
        return None
    frame = variables["target_frame_ref"]()
    return _notes.get(frame, {}).get((frame.recomp_counter[variables["gid"]], function))


def first_plan(function: Any, program: Any, true: Any) -> Any:
    """None if that call ran exactly."""
    first = first_pass(function)
    return first.plan if first and first.program is program and first.true == true else None


def is_recomputing() -> bool:
    return "target_frame_ref" in _variables_of_hook()
