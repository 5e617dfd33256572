"""What any code gets from `torch.cuda` for an XLA device, and operators that only CUDA has."""

import pytest
import torch
import triton
from support import assert_close, assert_equal, xla
from triton._C.libtriton import nvidia


def test_queries_answer_for_the_devices_gpu():
    device = xla(torch.ones(1)).device
    driver = triton.runtime.driver.active
    properties = torch.cuda.get_device_properties(device)
    expected = driver.utils.get_device_properties(0)
    assert properties.multi_processor_count == expected["multiprocessor_count"]
    assert torch.cuda.get_device_capability(device) == divmod(driver.get_current_target().arch, 10)
    assert torch.cuda.get_device_name("xla") == properties.name
    free, total = torch.cuda.mem_get_info(device=device)
    assert 0 < free <= total == properties.total_memory
    assert 0 < torch.cuda.memory_allocated(device) <= torch.cuda.max_memory_allocated(device)
    torch.cuda.current_stream(device).synchronize()


@pytest.mark.gpu
@pytest.mark.usefixtures("clean_graph")
def test_the_peak_of_memory_can_be_reset():
    large = torch.randn(1 << 24, device="xla")
    torch.cuda.synchronize("xla")
    del large
    peak = torch.cuda.max_memory_allocated("xla")
    torch.cuda.reset_peak_memory_stats("xla")
    assert torch.cuda.max_memory_allocated("xla") == torch.cuda.memory_allocated("xla")
    assert torch.cuda.max_memory_allocated("xla") <= peak - (4 << 24)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch and a GPU")
def test_properties_are_those_that_torch_reports():
    true = torch.cuda.get_device_properties(0)
    ours = vars(torch.cuda.get_device_properties("xla:0"))
    assert ours == {name: getattr(true, name) for name in ours}


@pytest.mark.host
def test_a_guard_changes_the_default_xla_device():
    with torch.cuda.device(torch.device("xla:1")):
        inside = torch.ones(1, device="xla")
    assert (inside.device.index, torch.ones(1, device="xla").device.index) == (1, 0)


def test_random_state_can_be_restored():
    state = torch.cuda.get_rng_state("xla")
    first = torch.rand(4, device="xla").cpu()
    torch.cuda.set_rng_state(state, "xla")
    second, third = (torch.rand(4, device="xla").cpu() for _ in range(2))
    assert first.equal(second) and not first.equal(third)


def test_guards_and_queries_compile(fresh_compiler):
    @torch.compile(fullgraph=True)
    def run(x):
        with torch.cuda.device(x.device):
            warp = torch.cuda.get_device_properties(x.device).warp_size
            return x * warp + torch.cuda.get_device_capability(x.device)[0]

    x = torch.randn(4)
    assert_close(run(xla(x)), x * 32 + torch.cuda.get_device_capability("xla")[0])


def test_products_with_a_wider_result():
    left, right, bias = (
        torch.randn(2, 8, 64).bfloat16(),
        torch.randn(2, 64, 4).bfloat16(),
        torch.randn(8, 4),
    )
    true = left.float() @ right.float()
    assert_close(torch.bmm(xla(left), xla(right), out_dtype=torch.float32), true)
    assert_close(torch.mm(xla(left)[1], xla(right)[1], out_dtype=torch.float32), true[1])
    total = xla(bias)
    torch.addmm(total, xla(left[0]), xla(right[0]), out_dtype=torch.float32, alpha=2, out=total)
    assert_close(total, bias + 2 * true[0])
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.mm(xla(left[0]), xla(left[0]), out_dtype=torch.float32)


def test_products_of_eight_bit_matrices():
    left, right = torch.randint(-128, 128, (2, 32, 32), dtype=torch.int8)
    assert_equal(torch._int_mm(xla(left), xla(right)), left.int() @ right.int())
    left, right = torch.randn(2, 16, 16).to(torch.float8_e4m3fn)
    scales = torch.rand(16, 1), torch.rand(1, 16)
    out = torch._scaled_mm(xla(left), xla(right).t(), *map(xla, scales), out_dtype=torch.float32)
    assert_close(
        out, (left.float() * scales[0]) @ (right.float().t() * scales[1]), rtol=1e-2, atol=2e-3
    )


def test_an_operator_in_cuda_cpp_is_refused_by_name():
    with torch.library._scoped_library("extension", "DEF") as library:
        library.define("fused(Tensor x) -> Tensor")
        library.m.impl("fused", "CUDA", torch.neg, False)  # As C++ registers it.
        with pytest.raises(NotImplementedError, match="extension::fused is backed by CUDA C"):
            torch.ops.extension.fused(xla(torch.ones(2)))


def test_tritons_binding_of_cublas():
    left, right, bias = torch.randn(3, 16, 16).half()
    handle, out = nvidia.cublas.CublasLt, xla(torch.zeros(16, 16).half())
    true = left.float() @ right.float().t()
    handle.matmul(None, xla(left), xla(right), out)
    assert_close(out, true.half())
    handle.gemm(None, xla(left), xla(right), xla(bias), out, 2.0, 0.5)
    assert_close(out, (2 * true + 0.5 * bias.float()).half())


def test_indices_of_both_integer_types():
    x, rows, columns = torch.randn(4, 4), torch.tensor([0, 2]), torch.tensor([3, 1]).int()
    on_xla = xla(x)
    on_xla[xla(rows), xla(columns)] = 2
    x[rows, columns] = 2
    assert_equal(on_xla, x)
