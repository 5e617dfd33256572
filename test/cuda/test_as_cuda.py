"""`init(as_cuda=...)`, on a made-up library that has each kind of expression."""

import importlib
import sys

import pytest
import torch
import torch_xla
from support import assert_close, assert_equal, counter, xla

import torch_xla_triton

torch_xla_triton.init(as_cuda=["written_for_cuda"])
library = importlib.import_module("written_for_cuda")
operators = torch.ops.written_for_cuda


def test_the_library_sees_cuda_and_other_code_the_truth():
    x = torch.randn(3, 7)
    out = library.scale(xla(x).t(), 2.0)
    assert_equal(out, x.t() * 2)
    assert library.views_of(out) == ("cuda:0", "cuda:0", True, True)
    assert (out.is_cuda, out.device.type, str(out.device)) == (False, "xla", "xla:0")
    with pytest.raises(AssertionError):
        library.scale(x, 2.0)


@pytest.mark.parametrize("way", library.ALLOCATIONS)
def test_what_it_allocates_on_cuda_lands_on_xla(way):
    assert library.ALLOCATIONS[way]().device == torch_xla.device()


def test_other_objects_keep_their_attributes():
    assert library.read(library.Token("xla", "perhaps", lambda: 3, str)) == (
        "xla",
        "perhaps",
        3,
        "0",
    )


def test_code_that_it_generates_is_rewritten_too(tmp_path):
    source = "import torch\ndef answer(): return torch.ones(1, device='cuda').is_cuda"
    assert [answer() for answer in library.run_generated(source, tmp_path)] == [True, True]


def test_its_own_compiled_helper(fresh_compiler):
    x = torch.randn(5)
    assert_close(library.compiled_helper(xla(x)), (x + 1) * 3)
    assert_equal(library.compiled_helper(x), x)


def test_streams_and_events():
    x = torch.randn(5)
    out, milliseconds = library.on_a_side_stream(xla(x))
    assert_equal(out, x * 2)
    assert milliseconds > 0
    with pytest.raises(NotImplementedError, match="replay"):
        library.capture()


def test_seeds_for_its_kernels_follow_manual_seed():
    first = [library.next_seed() for _ in range(3)]
    torch.manual_seed(0)
    assert [library.next_seed() for _ in range(3)] == first
    assert len(set(map(tuple, first))) == 3


@pytest.mark.parametrize("device_type", ["xla", "cuda"])
def test_it_sees_autocast_in_both_passes(device_type):
    x = xla(torch.randn(4, 4)).requires_grad_()
    with torch.autocast(device_type, torch.bfloat16):
        out = library.Square.apply(x)
    out.sum().backward()
    assert library.Square.seen == (True, torch.bfloat16, torch.bfloat16)


@pytest.mark.parametrize("compiled", [False, True])
def test_operators_that_it_registers_for_cuda(compiled, fresh_compiler):
    def run(x):
        operators.scale_(x[1:], 0.5)
        return operators.spread(x)

    x = torch.randn(4)
    on_xla = xla(x)
    out = (torch.compile(run, fullgraph=True) if compiled else run)(on_xla)
    x[1:] *= 0.5
    assert_equal(on_xla, x)
    assert_equal(out, torch.stack([x * 2, torch.zeros(4)], 1).flatten())
    assert_equal(library.triple(on_xla), x * 3)


def test_an_operator_backed_by_native_code_is_refused_by_name():
    x = torch.randn(4)
    with pytest.raises(NotImplementedError, match="written_for_cuda::native is backed by CUDA C"):
        operators.native(xla(x))
    assert_equal(operators.native_or_portable(xla(x)), -x)


def test_it_can_replace_an_operator_of_pytorch_for_a_while():
    x, launches = torch.randn(4), counter("TritonLaunches")
    with torch.library._scoped_library("aten", "IMPL") as aten:
        library.replace_sine(aten)
        assert_equal(xla(x).sin(), x * 5)
    assert_close(xla(x).sin(), x.sin())
    assert counter("TritonLaunches") == launches + 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch and a GPU")
def test_it_still_serves_cuda_tensors(fresh_compiler):
    x = torch.randn(5)
    for device in "cuda", "xla", "cuda":
        for out in (library.scale(x.to(device) + 1, 3.0), library.compiled_helper(x.to(device))):
            assert out.device.type == device
            assert_close(out, (x + 1) * 3)


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["json"], RuntimeError, "'json', which is already imported"),
        (["torch.nn"], ValueError, "cannot take 'torch.nn'"),
        (["a/b"], ValueError, "cannot take 'a/b'"),
        ([sys], TypeError, "names of packages"),
        (3, TypeError, "list of package names"),
    ],
)
def test_bad_names(names, error, message):
    with pytest.raises(error, match=message):
        torch_xla_triton.init(as_cuda=names)


def test_names_as_people_type_them():
    torch_xla_triton.init(as_cuda=" written-for-cuda, liger-kernel")
    with pytest.warns(UserWarning, match="no such package"):
        torch_xla_triton.init(as_cuda=["not_installed_anywhere"])


def test_a_script_and_a_default_package_that_came_first(run_program, tmp_path):
    (tmp_path / "fla.py").write_text("def check(x): return x.is_cuda")
    process = run_program("""
        import fla, torch, torch_xla_triton
        from torch import cuda
        print("once")

        def earlier():
            return torch.arange(3.0, device="cuda")

        def nested():
            torch_xla_triton.init(as_cuda=["__main__"])

        try:
            nested()
        except RuntimeError as error:
            print("top level" in str(error))
        if __name__ == "__main__":
            torch_xla_triton.init(as_cuda=["__main__"])
            x = earlier()
        else:
            print("never")
        print(x.is_cuda, x.is_xla, fla.check(x), cuda.is_available(), (x + x.cpu().cuda()).tolist())
    """)
    assert process.stdout == "once\nTrue\nTrue True True True [0.0, 2.0, 4.0]\n"
