"""Launches on CUDA tensors still go to Triton's own driver."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from support import assert_equal, copy, counter, xla

from torch_xla_triton.launch import driver


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch and a GPU")
def test_one_kernel_on_xla_and_cuda_tensors():
    x = torch.randn(8)
    for device in "xla", "cuda", "xla", "cuda":
        out = torch.empty(8, device=device)
        copy[(1,)](x.to(device), out, 8, BLOCK=8)
        assert_equal(out, x)
    with pytest.raises(ValueError, match="'copy': argument 'x' is on cuda"):
        copy[(1,)](x.cuda(), xla(x), 8, BLOCK=8)


def test_routing_with_a_stand_in_for_tritons_driver(monkeypatch):
    kernel, x = triton.jit(copy.fn), torch.randn(8)
    on_xla = torch.empty(8, device="xla")
    compiled = kernel[(1,)](xla(x), on_xla, 8, BLOCK=8)

    # CPU tensors play CUDA's, in a process that has had some.
    native = mock.Mock()
    native.utils.get_device_properties.return_value = {"max_shared_mem": 1 << 17}
    native.utils.load_binary.return_value = "module", "function", 1, 0, 1024
    monkeypatch.setattr(triton.runtime.driver, "_default", native)
    monkeypatch.setattr(driver, "_has_cuda_tensors", True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda ordinal: (9, 0))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: 77, raising=False)
    monkeypatch.setattr(compiled, "module", compiled.module)  # Put back before it is unloaded.

    launches, out = counter("TritonLaunches"), torch.empty(8)
    kernel[(3,)](x, out, 8, BLOCK=8)
    (call,) = native.launcher_cls.return_value.call_args_list
    assert call.args[:5] == (3, 1, 1, 77, "function") and call.args[-3] is out
    assert counter("TritonLaunches") == launches

    kernel[(1,)](xla(x) * 2, on_xla, 8, BLOCK=8)
    assert native.launcher_cls.return_value.call_count == 1
    assert_equal(on_xla, x * 2)


@triton.jit
def double_at(address, others):
    pointer = (address + others[0]).to(tl.pointer_type(tl.float32)) + tl.arange(0, 4)
    tl.store(pointer, 2 * tl.load(pointer))


@pytest.mark.parametrize(
    "launch",
    [
        lambda at: double_at[(1,)](at, (16,)),
        lambda at: double_at[(1,)](others=(16,), address=at),
        lambda at: double_at[(1,)](16, (at,)),
    ],
    ids=["positional", "named", "in a tuple"],
)
def test_an_xla_address_makes_a_launch_ours_beside_cuda_tensors(launch, monkeypatch):
    monkeypatch.setattr(driver, "_has_cuda_tensors", True)
    values = torch.randn(8)
    x = xla(values)
    launch(x.data_ptr())
    assert_equal(x, torch.cat([values[:4], 2 * values[4:]]))
    assert not driver.is_ours([values.data_ptr(), (16,)], {})
