"""Which graphs XLA may compile with its Triton kernels for normalizations."""

import pytest
import torch
import torch_xla
from torch.nn import functional as F

from torch_xla_triton.runtime import options
from torch_xla_triton.xla import proto


def flags_for(result, backend="gpu"):
    program = torch_xla._XLAC._get_xla_tensors_hlo_proto([result])
    overrides = proto.CompileOptions.FromString(options.for_program(backend, program)).overrides
    return {entry.name: entry.value.text for entry in overrides}


@pytest.mark.parametrize(
    ("function", "rows", "keeps_the_pass"),
    [
        (lambda x: x.softmax(-1), 1024, True),
        (lambda x: x.bfloat16().log_softmax(-1), 1024, True),
        (torch.compile(lambda x: (x * 2).softmax(-1)), 1024, True),
        (lambda x: x.softmax(-1), 8, False),
        (lambda x: F.layer_norm(x, (1024,)), 1024, False),
        (lambda x: x.sum(-1).softmax(-1) * x, 1024, False),
    ],
)
def test_only_a_large_softmax_keeps_the_pass(function, rows, keeps_the_pass, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    flags = flags_for(function(torch.randn(rows, 1024).to("xla")))
    assert flags == (
        {} if keeps_the_pass else {"xla_disable_hlo_passes": "triton-softmax-rewriter"}
    )


def test_the_host_and_the_users_own_list_are_left_alone(monkeypatch):
    result = torch.randn(8, 8).to("xla").softmax(-1)
    assert flags_for(result, "host") == {}
    monkeypatch.setenv("XLA_FLAGS", "--xla_disable_hlo_passes=")
    assert flags_for(result) == {}


@pytest.mark.gpu
def test_xla_follows_the_choice(run_program, tmp_path):
    run_program(
        """
        import torch, torch_xla_triton
        torch_xla_triton.init()
        for rows in (8, 1024):
            x = torch.randn(rows, 1024)
            torch.testing.assert_close(x.to("xla").softmax(-1).cpu(), x.softmax(-1))
        """,
        XLA_FLAGS=f"--xla_dump_to={tmp_path}",
    )
    programs = sorted(tmp_path.glob("*gpu_after_optimizations.txt"))
    assert ["__triton" in path.read_text() for path in programs] == [False, True]


def test_a_loop_also_leaves_out_the_pass_that_would_copy_its_rows(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    result, _ = torch.nn.RNN(4, 4).to("xla")(torch.randn(9, 2, 4).to("xla"))
    assert "dynamic-slice-annotator" in flags_for(result)["xla_disable_hlo_passes"].split(",")
