"""A `TorchDispatchMode` sees XLA tensors as it sees others, and changes nothing about them."""

import functools

import pytest
import torch
from support import assert_close, assert_equal, copy, xla
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

MAKERS = {
    "zeros": lambda: torch.zeros(4, 4, device="xla"),
    "empty": lambda: torch.empty(4, 4, device="xla")[:4].zero_(),
    "moved": lambda: torch.zeros(4, 4).to("xla"),
    "like": lambda: torch.zeros_like(torch.ones(4, 4, device="xla")),
}


@pytest.mark.parametrize("way", MAKERS)
def test_views_and_launches(way):
    x, expected = torch.randn(4), torch.zeros(4, 4)
    expected[:, 0], expected[2] = 1, x
    with FlopCounterMode(display=False) as counter:
        out = MAKERS[way]()
        out[:, 0] = 1
        copy[(1,)](xla(x), out[2], 4, BLOCK=4)
        out @ out
    assert_equal(out, expected)
    assert counter.get_total_flops() == 2 * 4**3


def test_gradients_and_strides():
    x = torch.randn(3, requires_grad=True)
    with FlopCounterMode(display=False):
        x.to("xla").square().sum().backward()
        assert torch.empty_strided((2, 3), (1, 2), device="xla").stride() == (1, 2)
    assert_equal(x.grad, 2 * x)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if torch.is_tensor(leaf)]
        storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        geometries = [(t.shape, t.stride(), t.storage_offset()) for t in tensors]
        self.calls.append((operator, geometries, [storages.index(s) for s in storages]))
        return result


def chunked_product(left, right):
    out = torch.empty(4, 4, device=left.device)
    for rows, into in zip(left.split(2), out.split(2), strict=True):
        torch.mm(rows, right.t(), out=into)
    out.t()[1].mul_(2)
    return torch.addmm(out, left, right, out=out).view(-1)


def test_a_mode_sees_the_operators_and_aliases_that_it_sees_elsewhere(full_precision):
    inputs = torch.randn(4, 4), torch.randn(4, 4)
    with Recorder() as on_cpu:
        expected = chunked_product(*inputs)
    inputs = [xla(tensor) for tensor in inputs]
    with Recorder() as outer, Recorder() as inner:
        result = chunked_product(*inputs)
    torch.testing.assert_close(result.cpu(), expected)
    assert inner.calls == outer.calls == on_cpu.calls


def test_selective_checkpointing_keeps_what_its_policy_names(full_precision):
    def block(x, weight):
        return (x @ weight).t().sin() @ weight

    def gradients(device):
        torch.manual_seed(0)
        inputs = [torch.randn(4, 4).to(device).requires_grad_() for _ in range(2)]
        contexts = functools.partial(
            create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
        )
        with FlopCounterMode(display=False) as counter:
            checkpoint(block, *inputs, use_reentrant=False, context_fn=contexts).sum().backward()
        return [tensor.grad.cpu() for tensor in inputs], counter.get_total_flops()

    torch.testing.assert_close(gradients("xla"), gradients("cpu"))


def test_make_fx_traces_real_tensors():
    def function(tensor):
        result = (tensor.sin() * torch.arange(3, device=tensor.device)).t()
        result[1].add_(tensor[:, 0])
        return result

    example, other = torch.randn(2, 2, 3)
    graph = make_fx(function)(example.to("xla"))
    assert_close(graph(other.to("xla")), function(other))
