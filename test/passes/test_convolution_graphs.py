"""Which programs have their convolutions in XLA's CUDA graphs, and what those compute."""

import pytest
import torch
import torch_xla
from support import affine, over, xla
from torch.nn import functional as F

from torch_xla_triton.passes import convolution_graphs, early_results, pipeline
from torch_xla_triton.runtime import options
from torch_xla_triton.xla import proto

ENOUGH = convolution_graphs.LEAST_CONVOLUTIONS


def launched(x):
    same = torch.empty_like(x := x.contiguous())
    over(affine, x, x, same, 1.0, 0.0)
    return same


def convolved(x, layers=ENOUGH):
    for _ in range(layers):
        x = F.conv2d(x, xla(torch.randn(4, 4, 3, 3)), padding=1).sin()
    return x


def images():
    return xla(torch.randn(2, 4, 8, 8))


def program_of(*results):
    program = torch_xla._XLAC._get_xla_tensors_hlo_proto(list(results))
    return program, pipeline.rewrite(program)


@pytest.mark.parametrize(
    ("function", "is_captured"),
    [
        (lambda x: launched(convolved(x)), True),
        (lambda x: torch.compile(convolved)(launched(x)), True),
        (convolved, False),
        (lambda x: launched(convolved(x, ENOUGH - 1)), False),
        (lambda x: launched(convolved(x).sort().values), False),
        (lambda x: torch.nn.RNN(8, 8).to("xla")(launched(convolved(x))[0].tile(4, 1, 1))[0], False),
    ],
    ids=["launch", "compiled", "no launch", "few", "sort", "loop"],
)
def test_a_program_needs_a_launch_and_nothing_that_cuts_it(function, is_captured):
    assert convolution_graphs.can_capture(*program_of(function(images()))) == is_captured


@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_a_step_that_sends_its_loss_early_needs_a_launch_on_each_side(forward, backward):
    x = images().requires_grad_()
    shift = launched(images()) if forward else images()
    loss = convolved(x + shift, 3 * ENOUGH).sum()
    loss.backward()
    program, module = program_of(loss, launched(x.grad) if backward else x.grad)
    assert early_results.positions(module) == [0]
    assert convolution_graphs.can_capture(program, module) == (forward and backward)


@pytest.mark.parametrize(
    ("chosen", "is_captured"),
    [
        ("", True),
        ("--xla_gpu_enable_command_buffer=-CONVOLUTION", False),
        ("--xla_gpu_autotune_level=0", False),
    ],
)
def test_the_users_own_flags_are_left_alone(chosen, is_captured, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", chosen)
    flags = options.with_captured_convolutions(program_of(convolved(images()))[0])
    texts = [entry.value.text for entry in proto.CompileOptions.FromString(flags).overrides]
    assert any("CONVOLUTION" in text for text in texts) == is_captured


@pytest.mark.gpu
def test_they_follow_new_addresses_also_in_a_process_that_tunes_nothing(run_program, tmp_path):
    source = """
        import torch, torch_xla, torch_xla_triton
        from support import affine, over
        from torch.nn import functional as F

        torch_xla_triton.init()
        torch.backends.cudnn.allow_tf32 = False

        def layers(x, weight):
            for _ in range(8):
                x = F.conv2d(x, weight, padding=1).sin()
            return x

        kept = []
        for step in range(5):
            x, weight = torch.randn(2, 8, 16, 16), torch.randn(8, 8, 3, 3) / 9
            kept += x.to("xla"), weight.to("xla")
            result = layers(*kept[-2:])
            kept.append(torch.empty_like(result))
            over(affine, result, result, kept[-1], 2.0, 0.0)
            del result
            torch_xla.sync()
            torch.testing.assert_close(kept[-1].cpu(), 2 * layers(x, weight), atol=1e-3, rtol=0)
        """
    for _ in range(2):
        run_program(source, TORCH_XLA_TRITON_CACHE="on", XDG_CACHE_HOME=tmp_path)
    assert any(tmp_path.rglob("*.xla"))
    run_program(source, XLA_FLAGS=f"--xla_dump_to={tmp_path}")
    thunks = "".join(path.read_text() for path in tmp_path.glob("*after_thunk_passes.txt"))
    lines = [line for line in thunks.splitlines() if "kConvolution" in line]
    assert lines and all(line.startswith(" ") for line in lines)  # Indented ones are captured.
