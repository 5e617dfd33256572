"""Liger's cross entropy, plain or fused with a linear layer, in a padded graph. See Note [Buckets].

Its Python code reads values and loops over chunks of the rows, so each number of rows is a graph of
its own. But a row whose target is ignored adds nothing to the loss or to a gradient. So where the
number changes, the whole function becomes one operator, whose rule passes the padding as such rows.
"""

import functools
import json
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from torch_xla_triton.compile.buckets.padded import Padded
from torch_xla_triton.compile.buckets.sizes import NoRule
from torch_xla_triton.compile.buckets.steps import rule
from torch_xla_triton.launch import sites, symbolic
from torch_xla_triton.patching import Function, after_import, at_init

Tensor = torch.Tensor

# Those that change nothing about which results there are, or whether rows are independent.
_PLAIN_OPTIONS = (
    *("ignore_index", "lse_square_scale", "label_smoothing", "softcap", "accum_dtype"),
    *("chunk_mem_const", "return_token_accuracy"),
)
# Liger's functions, by the number of tensors that they take before the target.
_NAMES = {1: "liger_cross_entropy", 2: "liger_fused_linear_cross_entropy"}
_ligers: dict[int, Function] = {}


@at_init()
def take_padded_rows() -> None:
    """Liger's loss would compile its loop over chunks again for each number of rows."""
    # Not with `patch`, after which Dynamo would compile none of the function at fixed sizes.
    after_import("liger_kernel.transformers.functional", _wrap, take_padded_rows.__doc__)


def _wrap(module: Any) -> None:
    for count, name in _NAMES.items():
        _ligers[count] = getattr(module, name)
        setattr(module, name, _wrapped(count, getattr(module, "CrossEntropyOutput", None)))


def _wrapped(count: int, output_type: Any) -> Function:
    original = _ligers[count]

    @functools.wraps(original)
    def wrapper(*args: Any, **options: Any) -> Any:
        if not (
            torch.compiler.is_dynamo_compiling()
            and len(args) == count + 1
            and _applies(args, options)
        ):
            return original(*args, **options)
        loss, accuracy = _as_one_operator(
            args[0], args[1] if count == 2 else None, args[-1], **options
        )
        if count == 1:  # Only the fused loss is float32 whatever its input.
            loss = loss.to(args[0].dtype)
        if options.get("return_token_accuracy"):
            return output_type(loss=loss, token_accuracy=accuracy)
        return loss

    return wrapper


def _applies(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if args[0].device.type != "xla" or has_static_value(args[0].shape[0]):
        return False
    # The operator works only in a process that has imported Liger. Dynamo would take the public
    # `is_exporting()` for true in any trace.
    if torch.compiler._is_exporting_flag:
        return False
    if torch.is_grad_enabled() and not args[0].requires_grad:
        return False  # Liger then leaves out the weight's gradient too.
    return options.get("reduction", "mean") in ("mean", "sum") and all(
        not isinstance(value, Tensor)
        and (name in _PLAIN_OPTIONS or name == "reduction" or value is None or value is False)
        for name, value in options.items()
    )


@torch.compiler.allow_in_graph
def _as_one_operator(rows: Tensor, weight: Tensor | None, target: Tensor, **options: Any) -> Any:
    settings = {
        "options": {name: symbolic.fixed(value) for name, value in options.items()},
        "autocast": torch.get_autocast_dtype("xla") if torch.is_autocast_enabled("xla") else None,
        # Of the rows, and of the weight too.
        "gradients": (1 + (weight is not None and weight.requires_grad)) * torch.is_grad_enabled(),
    }
    text = json.dumps(settings, default=lambda dtype: str(dtype).removeprefix("torch."))
    return tuple(_loss(rows, weight, target, text)[:2])


def _dtype(name: str | None) -> Any:
    return name and getattr(torch, name)


@torch.library.custom_op("torch_xla_triton_live::liger_loss", mutates_args=())
def _loss(rows: Tensor, weight: Tensor | None, target: Tensor, text: str) -> list[Tensor]:
    """The loss, the accuracy, and the gradients, which Liger too works out at once."""
    settings = json.loads(text)
    options, autocast, count = settings["options"], settings["autocast"], settings["gradients"]
    if "accum_dtype" in options:
        options["accum_dtype"] = _dtype(options["accum_dtype"])
    # The plain loss overwrites its logits.
    given = [rows.clone()] if weight is None else [rows, weight]
    leaves = [each.detach().requires_grad_(i < count) for i, each in enumerate(given)]
    with (
        torch.enable_grad(),
        torch.autocast("xla", _dtype(autocast), enabled=bool(autocast)),
        sites.known_to_change("n_non_ignore", "sum_non_ignore_weight"),
    ):
        result = _ligers[len(leaves)](*leaves, target, **options)
    loss: Any = getattr(result, "loss", result)
    accuracy = getattr(result, "token_accuracy", torch.zeros_like(loss))
    gradients = torch.autograd.grad(loss, leaves[:count]) if count else ()
    return [loss.detach().float(), accuracy.detach().float(), *gradients]


@_loss.register_fake
def _(rows: Tensor, weight: Any, target: Tensor, text: str) -> list[Tensor]:
    scalars = [rows.new_empty((), dtype=torch.float32) for _ in range(2)]
    return [*scalars, *map(torch.empty_like, (rows, weight)[: json.loads(text)["gradients"]])]


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.save_for_backward(*output[2:])
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    scaled = [each * grads[0] for each in ctx.saved_tensors]
    return *scaled, *[None] * (4 - len(scaled))


_loss.register_autograd(_differentiate, setup_context=_save)


@rule("torch_xla_triton_live::liger_loss")
def _with_ignored_rows(op: Any, rows: Padded, weight: Any, target: Padded, text: str) -> Any:
    if (weight and weight.padded_axes()) or rows.padded_axes([1]):
        raise NoRule("a weight or a row whose size changes")
    ignored = json.loads(text)["options"].get("ignore_index", -100)
    target = target.arranged(0, rows.dims[0]).filled(ignored)
    loss, accuracy, *gradients = op(
        rows.filled(0).tensor, weight and weight.tensor, target.tensor, text
    )
    return [loss, accuracy, *map(Padded.like, (rows, weight), gradients)]
