"""A launch runs once, however its results are read."""

import ctypes
import io

import pytest
import torch
import torch_xla
import triton
import triton.language as tl


@triton.jit
def ticket_kernel(counter, first, second):
    ticket = tl.atomic_add(counter, 1)
    tl.store(first + tl.program_id(0), ticket)
    tl.store(second + tl.program_id(0), ticket)
    if tl.program_id(0) == 0:
        tl.device_print("ticket", ticket)


def draw(counter):
    first, second = counter.new_empty(64), counter.new_empty(64)
    ticket_kernel[(64,)](counter, first, second)
    return first, second


def reloaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


def lines_printed(capfd):
    torch_xla.sync()
    torch_xla.core.xla_model.wait_device_ops()
    ctypes.CDLL(None).fflush(None)
    return capfd.readouterr().out.count("ticket")


READS = {
    "cpu": torch.Tensor.cpu,
    "tolist": lambda x: torch.tensor(x.tolist()),
    "of a result": lambda x: (x * 2).cpu() // 2,
    "of a view": lambda x: x.view(1, -1)[0].cpu(),
    "into a CPU tensor": lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x),
    "by a fallback": lambda x: (x.unique(), x.cpu())[1],
    "item": lambda x: (x.sum().item(), x.cpu())[1],
    "saved": reloaded,
    "by torch_xla": lambda x: torch_xla._XLAC._xla_get_cpu_tensors([x])[0],
    "by a sync of one": lambda x: torch_xla._XLAC._xla_sync_multi([x], []) or x.cpu(),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("compiles", [False, True])
def test_reading_each_result(read, compiles, capfd, clean_graph):
    draw(torch.zeros(1, dtype=torch.int32).to("xla"))
    assert (lines_of_one_launch := lines_printed(capfd))

    counter = torch.tensor([5], dtype=torch.int32).to("xla")
    first, second = (torch.compile(draw) if compiles else draw)(counter)
    later = second + 1
    found = [read(each).long() for each in (first, second, counter, later)]

    assert sorted(found[0].tolist()) == list(range(5, 69))
    assert torch.equal(found[0], found[1]) and torch.equal(found[0] + 1, found[3])
    assert found[2].item() == 69
    assert lines_printed(capfd) == lines_of_one_launch
