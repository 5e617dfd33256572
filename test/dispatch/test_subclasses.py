"""A subclass that wraps XLA tensors computes as one that wraps the CPU's."""

import pytest
import torch
from torch.utils._pytree import tree_map_only


class Scaled(torch.Tensor):
    """Stands for twice its `inner`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        tensor.inner = inner
        return tensor

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Scaled(tensors["inner"])

    def __repr__(self):
        return f"Scaled({self.inner})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator.is_view:
            return Scaled(operator(args[0].inner, *args[1:]))
        if operator is torch.ops.aten.neg_.default:
            args[0].inner.neg_()
            return args[0]
        return operator(*tree_map_only(Scaled, lambda x: x.inner.t().t() * 2, args), **kwargs or {})


def products(weight, x):
    return x @ weight.t(), weight[1] * weight[0]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_views_writes_and_products_with_plain_tensors(is_compiled, fresh_compiler):
    inner, x = torch.randn(2, 3, 4)

    def run(device, function):
        weight = Scaled(inner.to(device, copy=True))
        weight[1].neg_()
        return weight.inner, function(weight, x.to(device))

    ours = run("xla", torch.compile(products, fullgraph=True) if is_compiled else products)
    torch.testing.assert_close(ours, run("cpu", products), check_device=False)
