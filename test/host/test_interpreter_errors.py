"""What cannot give a GPU's result raises, and says where and why."""

import pytest
import torch
import triton
import triton.language as tl
from interpreter_launch import Launch, launch
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon._runtime import GluonASTSource
from triton.language.extra import libdevice

from torch_xla_triton.host.interpreter import KernelError, check_interpretable

TARGET = GPUTarget("cuda", 90, 32)


@triton.jit
def touch(pointers, ACTION: tl.constexpr):
    if ACTION == "load":
        tl.device_print("", tl.load(pointers))
    elif ACTION == "store":
        tl.store(pointers, 1)
    else:
        tl.atomic_add(pointers, 1)


@triton.jit
def access(x, start, ACTION: tl.constexpr):
    touch(x + start + tl.arange(0, 4), ACTION)


@pytest.mark.parametrize("action", ["load", "store", "atomic"])
@pytest.mark.parametrize("start", [-1, 1])
def test_out_of_bounds(action, start):
    x = torch.zeros(12)
    with pytest.raises(KernelError, match=f"'access' failed .* out-of-bounds {action}"):
        launch(access, x[4:8], start, ACTION=action)
    assert not x.any()


@pytest.mark.parametrize("action", ["store", "atomic"])
def test_writing_a_read_only_buffer(action):
    x = torch.zeros(4)
    with pytest.raises(KernelError, match="may only read"):
        launch(access, x, 0, ACTION=action, read_only=[x])
    assert not x.any()


def test_an_error_shows_the_line_of_each_call():
    with pytest.raises(KernelError) as caught:
        launch(access, torch.zeros(2), 0, ACTION="store")
    line = touch.fn.__code__.co_firstlineno + 5
    assert str(caught.value).splitlines()[2:] == [
        "    touch(x + start + tl.arange(0, 4), ACTION)",
        f'  File "{__file__}", line {line}, in touch',
        "    tl.store(pointers, 1)",
    ]


def test_misaligned_access():
    @triton.jit
    def kernel(x):
        tl.store((x + 1).to(tl.pointer_type(tl.int32)), 1)

    with pytest.raises(KernelError, match="misaligned store"):
        launch(kernel, torch.zeros(8, dtype=torch.int8))


def test_assertions_fire_only_in_debug_builds():
    @triton.jit
    def kernel(out, n):
        assert n > 0, "n is not positive"
        tl.device_assert(n > 1, "n is one")
        tl.store(out, n * n)

    out = torch.zeros(1)
    launch(kernel, out, -3)
    assert out.item() == 9
    for n, message in [(-3, "n is not positive"), (1, "n is one"), (2**20, "overflow")]:
        with pytest.raises(KernelError, match=message):
            launch(kernel, out, n, options={"debug": True})


@pytest.mark.parametrize("step", [0, 1])
def test_waiting_for_a_later_program(step, monkeypatch):
    @triton.jit
    def kernel(flag, step):
        tries = 0
        if tl.program_id(0) == 0:
            while tl.load(flag, volatile=True) == 0:
                tries += step
        tl.atomic_xchg(flag, tries + 1)

    monkeypatch.setattr("torch_xla_triton.host.evaluator._MAX_IDLE_POLLS", 50)
    with pytest.raises(KernelError, match="waiting for a later program"):
        launch(kernel, torch.zeros(1, dtype=torch.int32), step, grid=(2,))


@triton.jit
def assembly(x):
    tl.store(x, tl.inline_asm_elementwise("mov.b32 $0, 7;", "=r", [], tl.int32, True, 1))


@triton.jit
def bessel(x):
    tl.store(x, libdevice.j0(tl.load(x)))


@triton.jit
def plain(x):
    tl.store(x, 1)


@pytest.mark.parametrize(
    ("kernel", "options", "feature"),
    [
        (assembly, None, "inline assembly"),
        (bessel, None, "__nv_j0f"),
        (plain, {"launch_cooperative_grid": True}, "cooperative launch"),
    ],
    ids=["assembly", "extern", "cooperative"],
)
def test_refused_features(kernel, options, feature):
    compiled = Launch(kernel, torch.zeros(1), options=options).compiled
    with pytest.raises(NotImplementedError, match=f"'{kernel.__name__}' .*{feature}.*GPU back end"):
        check_interpretable(compiled)


def test_a_kernel_without_source_is_refused(tmp_path):
    path = tmp_path / "plain.ttir"
    path.write_text(Launch(plain, torch.zeros(1)).compiled.asm["ttir"])
    with pytest.raises(NotImplementedError, match="no Python source"):
        check_interpretable(triton.compile(str(path), target=TARGET))


def test_gluon_is_refused():
    @gluon.jit
    def kernel(x):
        pass

    compiled = triton.compile(GluonASTSource(kernel, {"x": "*fp32"}), target=TARGET)
    with pytest.raises(NotImplementedError, match="Gluon"):
        check_interpretable(compiled)


def test_dependent_launch_hints_are_accepted():
    @triton.jit
    def kernel(x):
        tl.extra.cuda.gdc_wait()
        tl.store(x, 1)
        tl.extra.cuda.gdc_launch_dependents()

    x = torch.zeros(1)
    launch(kernel, x)
    assert x.item() == 1
