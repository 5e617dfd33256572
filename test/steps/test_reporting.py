"""The progress line, and the warning about a program that keeps compiling."""

import os
import pty
import sys
import warnings

import pytest
import torch
import torch_xla
from support import xla

from torch_xla_triton.steps import progress, recompiling, reporting


@pytest.fixture
def warned(monkeypatch, clean_graph):
    monkeypatch.setattr(reporting, "watch", recompiling.Watch())
    monkeypatch.setattr(recompiling, "_MAX_VARIANTS", 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def grown(x, rounds):
    for _ in range(rounds):
        x = x.sin()
    return x


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (lambda x, i: xla(torch.rand(i + 2, 7)).tan(), r"float32 tensor from [4, 7] to [5, 7]"),
        (lambda x, i: torch.slice_copy(x, 0, i, i + 2).tan(), "an offset changes"),
        (lambda x, i: x.tan().softmax(0) + torch.arange(i, i + 9, device="xla"), "a number"),
        (lambda x, i: grown(x.tan(), i), "keeps growing"),
    ],
)
def test_one_warning_names_the_line_and_the_change(warned, step, said):
    x = xla(torch.rand(9))
    for i in range(6):
        result, line = step(x, i), sys._getframe().f_lineno + 1
        torch_xla.sync()
    [warning] = warned
    assert said in str(warning.message) and result.isfinite().all()
    assert (warning.filename, warning.lineno) == (__file__, line)


def test_a_program_that_settles_is_left_alone(warned):
    data = xla(torch.rand(40, 3))
    for i in range(30):
        (data[i : i + 2].cosh() * (i + 2.5) + xla(torch.rand(2 + i % 2)).sum()).cpu()
    assert not warned


def test_small_graphs_may_change_beside_a_large_one(warned):
    x = xla(torch.rand(5))
    for rounds in (20, 21):
        grown(x.cosh(), rounds).cpu()
    for size in range(2, 8):
        xla(torch.rand(size)).sin().cpu()
    assert not warned


def test_progress_shows_only_on_a_terminal(monkeypatch, capsys, clean_graph):
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setenv("TERM", "xterm")
    xla(torch.rand(3, 11)).erf().cpu()
    assert capsys.readouterr() == ("", "")

    screen, device = pty.openpty()
    with open(device, "w") as terminal, monkeypatch.context() as patches:
        patches.setattr(sys, "stderr", terminal)
        xla(torch.rand(3, 12)).erf().cpu()
        print("end", file=terminal, flush=True)
        shown = ""
        while "end" not in shown:
            shown += os.read(screen, 4096).decode()
    os.close(screen)
    assert "XLA is compiling" in shown and "for test_reporting.py:" in shown
    assert shown.endswith("\r\x1b[Kend\r\n")
