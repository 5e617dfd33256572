"""Runs kernels under SPMD, on a mesh of every device."""

import contextlib
import copy
import functools
import os
import re
from pathlib import Path

import pytest
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from integration_kernels import SQUARES, Square, leaves
from report import run_checks
from support import add, affine, assert_close, fill, over, row_sum, xla
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

import torch_xla_triton
from torch_xla_triton import shard_map
from torch_xla_triton.xla import xlac

torch_xla_triton.init()
xr.use_spmd()
DEVICES = xr.global_runtime_device_count()
MESH = xs.Mesh(range(DEVICES), (DEVICES,), ("data",))
ROWS = ("data", None)
COLLECTIVE = re.compile(r"all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")


def sharded(values, spec=ROWS):
    tensor = xla(values)
    xs.mark_sharding(tensor, MESH, spec)
    return tensor


def sum_rows(x):
    out = torch.empty(x.shape[0], device=x.device)
    row_sum[(x.shape[0],)](x, out, x.stride(0), x.shape[1], BLOCK=4)
    return out


@contextlib.contextmanager
def expecting_collectives(expected, marker="triton_kernel_call"):
    """Syncs, and looks at the optimized HLO of that graph."""

    def dumps():
        return set(Path(os.environ["REPORTS"]).glob("*SyncTensorsGraph*after_optimizations.txt"))

    torch_xla.sync(wait=True)
    before = dumps()
    dump = []
    yield dump
    torch_xla.sync(wait=True)
    text = "".join(file.read_text() for file in dumps() - before)
    dump.append(text)
    # On one device, all shardings give the same graph, which is compiled and dumped only once.
    assert marker in text or (DEVICES == 1 and not text)
    assert bool(COLLECTIVE.search(text)) == (expected and DEVICES > 1), text


def sharded_operand():
    x = torch.randn(8, 4)
    with expecting_collectives(False):
        result = sum_rows(sharded(x))
    assert_close(result, x.sum(1))
    assert_close(sum_rows(xs.mark_sharding(xla(x), MESH, (None, "data"))), x.sum(1))


def sharded_operand_in_place():
    x = torch.randn(8, 4)
    tensor = sharded(x)
    spec = torch_xla._XLAC._get_xla_sharding_spec(tensor)
    for _ in range(2):
        over(affine, tensor, tensor, tensor, 2.0, 1.0)
        over(affine, tensor[1:3], tensor[1:3], tensor[1:3], 3.0, 0.0)
        torch_xla.sync()
        x = 2 * x + 1
        x[1:3] *= 3
    assert_close(tensor, x)
    assert torch_xla._XLAC._get_xla_sharding_spec(tensor) == spec


def changing_scalar():
    x = torch.randn(8, 4)
    tensor = sharded(x)

    def scaled(shard, scale):
        out = torch.empty_like(shard)
        over(affine, shard, shard, out, scale, 0.0)
        return out

    for scale in (2.0, 3.0, 4.0):
        assert_close(scaled(tensor, scale), x * scale)
        assert_close(shard_map(scaled, MESH, [ROWS, None], ROWS)(tensor, scale), x * scale)


def local_shards():
    x, shapes = torch.randn(8, 4), []

    def local(shard):
        shapes.append(tuple(shard.shape))
        return sum_rows(shard)

    with expecting_collectives(False):
        result = shard_map(local, MESH, [ROWS], ("data",))(sharded(x))
    assert shapes == [(8 // DEVICES, 4)]
    assert_close(result, x.sum(1))


def local_shards_with_gradients():
    values = torch.randn(2, 8, 4)
    x, y = (sharded(value).requires_grad_() for value in values)

    def local(x, y):
        return Square.apply(x) * y, SQUARES["triton_op"](y + 1)

    with expecting_collectives(False):
        first, second = shard_map(local, MESH, [ROWS, ROWS], [ROWS, ROWS])(x, y)
        (first + second).backward(x.detach())
    a, b = leaves(*values, device="cpu")
    (a**2 * b + (b + 1) ** 2).backward(a.detach())
    assert_close(first, a**2 * b)
    assert_close(x.grad, a.grad)
    assert_close(y.grad, b.grad)


def replicated_weight():
    values = torch.randn(8, 4), torch.randn(4)
    (x, weight), (a, b) = leaves(*values), leaves(*values, device="cpu")
    local = shard_map(lambda x, w: Square.apply(x * w), MESH, [ROWS, (None,)], ROWS)
    loss = local(x, weight).sum()
    torch_xla.sync()  # Shards that backward needs outlive their graph.
    loss.backward()
    ((a * b) ** 2).sum().backward()
    assert_close(x.grad, a.grad)
    assert_close(weight.grad, b.grad)


def two_axes():
    shape = (2, DEVICES // 2) if DEVICES > 1 else (1, 1)
    mesh = xs.Mesh(range(DEVICES), shape, ("a", "b"))
    specs = [("b", "a"), (("b", "a"), None), ("a", None), (None, 1), (None, None)]
    for spec in specs:
        values, weight = torch.randn(2, 8, 4)
        (x,) = leaves(values)
        result = shard_map(Square.apply, mesh, [spec], spec)(x)
        result.backward(xla(weight))
        assert_close(result, values**2)
        assert_close(x.grad, 2 * values * weight)


def output_without_input():
    def local(shard):
        out = torch.empty_like(shard)
        over(fill, out, out, 7.0)
        zeros = torch.zeros_like(shard)
        over(affine, shard[0], shard[0], zeros[0], 2.0, 0.0)
        return out, zeros

    x = torch.randn(8, 4)
    sevens, doubled = shard_map(local, MESH, [ROWS], [ROWS, ROWS])(sharded(x))
    assert_close(sevens, torch.full((8, 4), 7))
    assert_close(doubled, 2 * x * (torch.arange(8) % (8 // DEVICES) == 0)[:, None])


def writing_a_shard():
    x = torch.randn(8, 4)
    tensor = sharded(x)
    with expecting_collectives(False):
        shard_map(lambda s: over(affine, s, s, s, 2.0, 0.0) and None, MESH, [ROWS], [])(tensor)
    assert_close(tensor, 2 * x)

    (leaf,) = leaves(x)
    result = leaf + 1
    shard_map(lambda shard: shard.mul_(3), MESH, [ROWS], ROWS)(result)
    result.sum().backward()
    assert_close(result, 3 * x + 3)
    assert_close(leaf.grad, torch.full((8, 4), 3))


def refusals():
    x = sharded(torch.randn(8, 4))
    with pytest.raises(ValueError, match="argument 0 has 2 dimensions"):
        shard_map(sum_rows, MESH, [("data",)], ("data",))(x)
    with pytest.raises(ValueError, match="the result has 1 dimensions"):
        shard_map(sum_rows, MESH, [ROWS], ROWS)(x)
    with pytest.raises(NotImplementedError, match="argument 0 is written, and shares memory"):
        shard_map(lambda a, b: a.add_(b), MESH, [ROWS, ROWS], ROWS)(x, x)
    if DEVICES > 1:
        with pytest.raises(ValueError, match="does not divide evenly"):
            shard_map(sum_rows, MESH, [ROWS], ("data",))(x[:7])


def index_out_of_range():
    """Only the last device has the bad index."""
    x, good = torch.randn(8, 4), torch.randint(4, (8, 1))
    bad = torch.cat([good[:-1], good[:1] * 0 + 9])

    def gather(x, index):
        return x.gather(1, index)

    for function in (gather, shard_map(gather, MESH, [ROWS, ROWS], ROWS)):
        assert_close(function(sharded(x), sharded(good)), gather(x, good))
        result, other = function(sharded(x), sharded(bad)), sharded(x) * 2
        torch_xla.sync()
        with pytest.raises(RuntimeError, match="gather: index 9"):
            result.cpu()
        assert_close(other, x * 2)


def unevenly_sharded_indices():
    x, y, index = torch.randn(8, 4), torch.randn(8, 4), torch.tensor([5, 0])
    assert_close(sharded(x).index_add_(0, xla(index), sharded(y)[:2]), x.index_add(0, index, y[:2]))


def copy_of_an_uneven_tensor():
    x = torch.randn(7, 4)
    reads = torch.equal, lambda *pair: torch_xla._XLAC._xla_get_cpu_tensors(pair)
    for read in *reads, lambda *_: torch_xla.sync():
        tensor = sharded(x)
        copy = tensor.clone()
        read(tensor, copy)
        assert_close(tensor * 2, x * 2)
        tensor.add_(1)
        torch_xla.sync()
        assert_close(copy * 2, x * 2)
        assert_close(tensor, x + 1)


def tensor_from_outside():
    x, other = torch.randn(8, 4), torch.randn(8 // DEVICES, 4)

    def local(shard):
        out = torch.empty_like(shard)
        over(add, shard, shard, outside, out)
        return out

    outside = xla(other)
    assert_close(shard_map(local, MESH, [ROWS], ROWS)(sharded(x)), x + other.repeat(DEVICES, 1))
    outside = sharded(other, (None, "data"))
    assert_close(shard_map(local, MESH, [ROWS], ROWS)(sharded(x)), x + other.repeat(DEVICES, 1))
    # It is pending, and the same graph also uses it whole.
    outside = xla(other).sin()
    result = shard_map(local, MESH, [ROWS], ROWS)(sharded(x)) * outside.sum()
    assert_close(result, (x + other.sin().repeat(DEVICES, 1)) * other.sin().sum())


def compiled():
    x = torch.randn(8, 4)
    step = torch.compile(lambda x: sum_rows(x * 2), backend="openxla", fullgraph=True)
    assert_close(step(sharded(x)), 2 * x.sum(1))


def compiled_training():
    """Data parallel, with the default back end: gradients are summed, and nothing is gathered."""
    nn, x = torch.nn, torch.randn(8, 3, 4)
    reference = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 2))
    model = copy.deepcopy(reference).to("xla")

    def train(forward, batch):
        optimizer = torch.optim.AdamW(forward.parameters(), 0.05, fused=True)
        for _ in range(3):
            forward(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()

    with expecting_collectives(True, marker="rsqrt") as dump:
        train(torch.compile(model), sharded(x, ("data", None, None)))
    assert "all-gather" not in dump[0]
    train(reference, x)
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(actual, expected, atol=5e-3, rtol=5e-3)


def training_without_syncs():
    reference, x = torch.nn.Linear(4, 6), torch.randn(8, 4)
    model = copy.deepcopy(reference).to("xla")
    for each, batch in ((reference, x), (model, sharded(x))):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for step in range(4):
            loss = each(batch).square().mean()
            # The step before has run.
            assert not (step and each is model and xlac.are_pending([each.weight])[0])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(model.weight, reference.weight, atol=5e-3, rtol=5e-3)


def fully_sharded_weights():
    """torch_xla's FSDP skips a weight that has any annotation, as one that was uploaded has."""
    reference, x = torch.nn.Linear(4, 8), torch.randn(8, 4)
    mesh = xs.Mesh(range(DEVICES), (DEVICES,), ("fsdp",))
    model = SpmdFullyShardedDataParallel(copy.deepcopy(reference), mesh=mesh)
    assert_close(model(xla(x)), reference(x), atol=5e-3, rtol=5e-3)
    shards = torch_xla._XLAC._get_local_shards([model.weight])[0]
    assert [shard.shape for shard, _ in shards] == [(8 // DEVICES, 4)] * DEVICES


def compiled_shard_map():
    x = torch.randn(8, 4)
    local = shard_map(sum_rows, MESH, [ROWS], ("data",))
    assert_close(
        torch.compile(lambda x: local(x * 2) + 1, backend="openxla")(sharded(x)), 2 * x.sum(1) + 1
    )


def attention_inputs():
    return [torch.randn(4, heads, 20, 8).half() for heads in (8, 4, 4)]


def check_attention(attend, tensors, specs, collectives=False):
    """`attend(attention, *tensors)` against the CPU. A spec of None leaves a tensor replicated."""
    exact = [tensor.float().requires_grad_() for tensor in tensors]
    reference = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    expected = attend(reference, *exact)
    expected.square().sum().backward()
    mesh = xs.Mesh(range(DEVICES), (max(DEVICES // 2, 1), min(DEVICES, 2)), ("data", "model"))
    inputs = [xla(tensor).requires_grad_() for tensor in tensors]
    for tensor, spec in zip(inputs, specs, strict=True):
        if spec:
            xs.mark_sharding(tensor, mesh, spec)
    with expecting_collectives(collectives) as dump, sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        output = attend(reference, *inputs)
        output.backward(2 * output.detach())
    assert "all-gather" not in dump[0] and "all-to-all" not in dump[0]
    assert_close(output, expected, atol=0.02, rtol=0.02)
    for actual, wanted in zip(inputs, exact, strict=True):
        assert_close(actual.grad, wanted.grad, atol=0.1, rtol=0.02)


def annotated_attention():
    for axes in (("data", "model"), None), (None, ("data", "model")), ("model", "data"):
        check_attention(lambda f, *t: f(*t), attention_inputs(), [(*axes, None, None)] * 3)


def attention_whose_sharding_is_inferred():
    def attend(attention, x):
        query, key, value = (t.unflatten(2, (4, 8)).transpose(1, 2) for t in (x, x.sin(), x.cos()))
        return attention(query, key, value, is_causal=True)

    for spec in ("data", None, None), (None, None, "model"), ("model", None, "data"):
        check_attention(attend, [torch.randn(4, 20, 32).half()], [spec])


def attention_with_a_shared_bias():
    tensors, spec = [*attention_inputs(), torch.randn(8, 20, 20).half()], ("data", None, None, None)
    check_attention(lambda f, *t: f(*t), tensors, [spec] * 3 + [None], collectives=True)


CHECKS = [
    annotated_attention,
    attention_whose_sharding_is_inferred,
    attention_with_a_shared_bias,
    sharded_operand,
    sharded_operand_in_place,
    changing_scalar,
    local_shards,
    local_shards_with_gradients,
    replicated_weight,
    two_axes,
    output_without_input,
    writing_a_shard,
    compiled,
    compiled_training,
    training_without_syncs,
    fully_sharded_weights,
    compiled_shard_map,
    tensor_from_outside,
    copy_of_an_uneven_tensor,
    refusals,
    index_out_of_range,
    unevenly_sharded_indices,
]
run_checks(CHECKS, "spmd", devices=DEVICES)
