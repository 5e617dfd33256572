"""The names that a program uses. On the CPU, `compiled` and `replayed` are plain Python."""

import copy
import functools
import io
import pickle
import re
import types

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import triton
import triton.language as tl
from support import affine, over
from tensors import random_programs
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_xla_triton

# Past its limit, Dynamo would stop compiling without a word.
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000

COMPILERS = {"default": {}, "dynamic": {"dynamic": True}, "openxla": {"backend": "openxla"}}
WIDTH = 4


def data(seed, shape, dtype=torch.float32):
    """Small whole numbers, so that most arithmetic is exact in every dtype."""
    generator = torch.Generator().manual_seed(seed)
    real, imaginary = torch.randint(-9, 10, (2, *shape), generator=generator)
    if dtype == torch.bool:
        return real > 0
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype, copy=True)


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def load(file, **options):
    return torch.load(io.BytesIO(file), weights_only=False, **options)


def printed(tensor):
    tensor = tensor.real
    values = re.split(r"device=|dtype=|grad_fn=|size=", str(tensor))[0]
    return [float(number) for number in re.findall(r"-?\d+\.?\d*(?:e[+-]\d+)?", values)]


def launch(x, y, shift, add):
    """Stores or adds `x + shift` to `y`, unseen by autograd."""
    if x.is_cpu:
        x, y = x.data, y.data
    strides = (random_programs.padded(tensor.stride(), 0) for tensor in (x, y))
    random_programs.launch(x, y, random_programs.padded(x.shape, 1), *strides, shift, add)


@triton.jit
def _transfer_rows(x, y, reach, columns, x_row, x_column, y_row, y_column, ADD: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, 128)
    source = tl.maximum(0, tl.minimum(row + reach, tl.num_programs(0) - 1))
    value = tl.load(x + source * x_row + column * x_column, column < columns) + row
    if ADD:
        tl.atomic_add(y + row * y_row + column * y_column, value, column < columns)
    else:
        tl.store(y + row * y_row + column * y_column, value, column < columns)


def launch_rows(x, y, reach, add):
    """Each row of `y` gets its own number and the row `reach` further on in `x`."""
    if not x.is_cpu:
        _transfer_rows[(len(y),)](
            x, y, reach, y.shape[1], *x.stride(), *y.stride(), add, num_warps=1
        )
        return
    rows = torch.arange(len(y))
    values = x.data[(rows + reach).clamp(0, len(y) - 1)] + rows[:, None]
    y.data.copy_(values + y.data if add else values)


def sharded(tensor, spec):
    """Over a mesh of 2 x 2 devices."""
    if not tensor.is_cpu:
        xs.mark_sharding(tensor, xs.Mesh([0, 1, 2, 3], (2, 2), ("a", "b")), spec)
    return tensor


class Twice(torch.autograd.Function):
    """Its backward pass reads what it saved."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x + x

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


class Model(nn.Module):
    """It has a tied weight, and buffers that each call writes."""

    def __init__(self, seed):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.second.weight = self.first.weight
        self.first.weight.data = data(seed, (WIDTH, WIDTH)) / 8
        self.first.bias.data = data(seed + 1, (WIDTH,)) / 8
        self.norm = nn.BatchNorm1d(WIDTH, eps=1.0)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.second(self.norm(self.first(x).tanh())).tanh()


def loss_of(model, x):
    return model(x).square().mean()


def train(model, optimizer, x):
    loss = loss_of(model, x)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


# Functions of two matrices of one shape, which may share memory. Each gives a tuple of tensors.


def computes(a, b):
    return (a * 2 - b,)


def writes(a, b):
    a.mul_(2)
    return (a + b,)


def writes_both(a, b):
    a.add_(1)
    b.neg_()
    return ()


def writes_a_row(a, b):
    a[1] = b[0] + 1
    return (b.sum(0),)


def writes_through_data(a, b):
    a.data.sub_(3)
    return (b * 1,)


def swaps(a, b):
    first, second = a.clone(), b.clone()
    a.copy_(second)
    b.copy_(first)
    return (first,)


def returns_inputs(a, b):
    return a.detach(), b


def returns_views(a, b):
    return a[1:], b.t()[a.shape[1] // 2]


def returns_copies(a, b):
    return a.clone(), a.clone(), b + 0


def returns_what_it_writes(a, b):
    a.sub_(1)
    return a, a[:, a.shape[1] // 2 :], a.clone()


def returns_aliases(a, b):
    total = a + b
    return total[1:], total.t(), total


def breaks_the_graph(a, b):
    row, total = a[0], a + b
    torch._dynamo.graph_break()
    row.add_(total[1])
    return a * 1, total[1]


def launches(a, b):
    result = b.clone(memory_format=torch.contiguous_format)
    if a.is_cpu:
        result.mul_(2).add_(1)
    else:
        over(affine, result, result, result, 2.0, 1.0)
    a.copy_(result)
    return (b - 1,)


ONLY_READ = [computes, returns_inputs, returns_views, returns_copies, returns_aliases]
WRITING = [writes, writes_both, writes_a_row, writes_through_data, swaps, returns_what_it_writes]
WRITING += [breaks_the_graph, launches]
REPLAYED = [computes, writes, writes_both, writes_a_row, swaps, launches, returns_copies]
REPLAYED += [returns_inputs, returns_views, returns_aliases, returns_what_it_writes]


@functools.cache
def _compiled(function, compiler):
    # Dynamo remembers by the code object which sizes have changed.
    twin = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(twin, **COMPILERS[compiler])


_replayed = functools.cache(torch_xla_triton.replay)


def names(device):
    """The globals of a program that runs on `device`."""
    common = [data, saved, load, printed, launch, Model, Twice, loss_of, train, checkpoint]
    common += [launch_rows, sharded, *ONLY_READ, *WRITING]
    known = {value.__name__: value for value in (torch, copy, pickle, *common)}
    known |= {"device": device, "utils": nn.utils}
    if device == "xla":
        own = {"compiled": _compiled, "replayed": _replayed, "replay": torch_xla_triton.replay}
        return known | own | {"sync": torch_xla.sync}
    plain = dict.fromkeys(["compiled", "replayed", "replay"], lambda function, *_: function)
    return known | plain | {"sync": lambda **_: None}
