"""Programs written for torch_xla 2.8."""

import numpy as np
import pytest
import torch
import torch_xla
import torch_xla.experimental.triton as xla_triton
import triton
import triton.language as tl
from support import add, assert_close, assert_equal, xla

gpu_custom_call = torch_xla._XLAC._xla_gpu_custom_call


def test_a_payload_serves_other_tensors_too():
    like = torch.empty(20, dtype=torch.int64, device="xla")
    payload = xla_triton.triton_call(like, like, like, 20, kernel=add, grid=(3,), BLOCK=8)
    for _ in range(2):
        x, y = torch.randint(1, 99, (2, 20))
        (out,) = gpu_custom_call([xla(x), xla(y)], payload, [x.shape], [torch.int64])
        assert_equal(out, x + y)


@pytest.mark.parametrize("scale", [0.1, np.float32(0.1)])
def test_floats_warps_and_a_listed_input_that_is_written(scale):
    @triton.jit
    def scaled_sum(x, scale, workspace, out):
        total = tl.sum(tl.load(x + tl.arange(0, 1024))) * scale
        tl.store(workspace, total)
        tl.store(out, total)

    x = torch.rand(1024)
    on_device, workspace = xla(x), xla([7.0])
    payload = xla_triton.triton_call(
        on_device, scale, workspace, workspace, kernel=scaled_sum, grid=1, num_warps=8
    )
    (out,) = gpu_custom_call([on_device, workspace], payload, [[1]], [torch.float32])
    torch_xla.sync()
    assert_close(out, x.sum()[None] * 0.1)
    assert workspace.item() == 7


def test_tensors_that_do_not_match_the_payload():
    x = torch.ones(4, device="xla")
    payload = xla_triton.triton_call(x, x, x, 4, kernel=add, grid=1, BLOCK=4)
    with pytest.raises(TypeError, match="'add' has pointers to"):
        gpu_custom_call([x], payload, [x.shape], [x.dtype])
    with pytest.raises(TypeError, match="payload must come from"):
        gpu_custom_call([x, x], b"bytes", [x.shape], [x.dtype])
