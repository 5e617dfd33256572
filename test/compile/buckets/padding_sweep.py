"""Compares PyTorch's samples of each operator in a bucket, with poisoned padding, with the CPU.

python test/compile/buckets/padding_sweep.py [--samples N] [--seed N] [--dtype NAME] [OPERATOR...]
"""

import argparse
import random
import sys
import warnings
from pathlib import Path

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("", "aten/sweep")]

import torch_xla_triton

torch_xla_triton.init()

import operator_calls  # noqa: E402
import torch  # noqa: E402
import torch_xla  # noqa: E402
from compile.buckets import padded_calls  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

# Their values are random, undefined, or one of several that are right.
_NOT_COMPARABLE = (
    *("empty", "rand", "normal", "bernoulli", "multinomial", "dropout", "uniform", "cauchy"),
    *("exponential", "geometric", "rrelu", "fractional", "lowrank", "resize", "jiterator"),
    *("linalg.", "fft.", "sparse", "svd", "qr", "unpool", "stft"),
)
# Only their first tensor changes its sizes, and not its number of channels.
_WITH_WEIGHTS = ("conv", "group_norm")
NAMES = [
    name
    for name in operator_calls.OPERATORS
    if not any(word in name for word in _NOT_COMPARABLE) or name == "linalg.vector_norm"
]


def _outcome(call, run):
    """The results, and then the gradients for random gradients of the results."""
    results = run(*call.args, **call.kwargs)
    chosen = tree_leaves(call.differentiable(results) if call.differentiable else results)
    ends = [x for x in chosen if torch.is_tensor(x) and x.requires_grad and x.is_floating_point()]
    inputs = [tensor for tensor in call.tensors() if tensor.requires_grad]
    gradients = []
    if ends and inputs:
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(end.shape, generator=generator).to(end) for end in ends]
        gradients = torch.autograd.grad(ends, inputs, seeds, allow_unused=True)
    torch_xla.sync()
    return [
        x.detach().cpu() if torch.is_tensor(x) else x for x in tree_leaves((results, gradients))
    ]


def _difference(actual, expected):
    is_narrow = any(torch.is_tensor(x) and x.dtype == torch.bfloat16 for x in expected)
    bound = 5e-2 if is_narrow else 1e-3
    try:
        torch.testing.assert_close(actual, expected, rtol=bound, atol=bound, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())[:200]
    return None


def _compiled(call, seed):
    """Half of the samples have only some sizes that change."""
    chance = random.Random(seed)
    share = chance.choice([1, 0.6])
    call = call.to("xla")
    sizes = {size for tensor in call.tensors() for size in tensor.shape if size > 1}
    changing = {size for size in sorted(sizes) if chance.random() < share} or sizes
    tensors, fixed_dims = call.tensors(), ()
    if any(word in call.operator.name for word in _WITH_WEIGHTS):
        tensors, fixed_dims = tensors[:1], (1,)
    padded_calls.with_changing_sizes(
        tensors,
        lambda x: [dim for dim, n in enumerate(x.shape) if n in changing and dim not in fixed_dims],
    )
    function = call.operator.op
    return _outcome(call, torch.compile(lambda *args, **kwargs: function(*args, **kwargs)))


def check(name, count, seed=0, dtype=torch.float32):
    """For each sample, "padded", "exact", "no rule: ..." or "WRONG ..."."""
    operator = operator_calls.OPERATORS[name]
    dtype = dtype if dtype in operator.dtypes else torch.int64
    calls = [
        call
        for call in operator_calls.samples(operator, dtype, 4 * count + 4, seed)
        if any(tensor.numel() > 1 for tensor in call.tensors())
    ]
    for position, call in enumerate(calls[:count]):
        try:
            expected = _outcome(call.to("cpu"), operator)
        except Exception:
            continue
        with padded_calls.padding_at_once():
            try:
                difference = _difference(_compiled(call, seed + position), expected)
            except Exception as error:
                difference = repr(error)[:200]
            missing, is_padded = (
                padded_calls.without_a_rule(),
                padded_calls.count("TritonPaddedCalls"),
            )
        if (
            difference
            and (is_padded or missing)
            and not _is_wrong_anyway(call, seed + position, expected)
        ):
            yield f"WRONG {name}{call}: {difference}"
        elif missing:
            yield f"no rule: {' '.join(missing)}"
        else:
            yield "padded" if is_padded else "exact"


def _is_wrong_anyway(call, seed, expected):
    """Whether the exact graph differs too, as it may where elements are tied."""
    torch._dynamo.reset()
    try:
        return _difference(_compiled(call, seed), expected) is not None
    except Exception:
        return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default="float32")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.names:
        print(name, list(check(name, options.samples, options.seed, options.dtype)), flush=True)
