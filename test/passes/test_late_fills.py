"""The zeros of a large scatter wait for its rows, and its values stay the same."""

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from support import assert_close, xla

from torch_xla_triton.passes import late_fills
from torch_xla_triton.xla import proto


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    monkeypatch.setattr(late_fills, "_LEAST_ELEMENTS", 1000)


def barriers(result):
    module = proto.Module.FromString(torch_xla._XLAC._get_xla_tensors_hlo_proto([result]))
    late_fills.fill_before_scatter(module)
    return sum(i.opcode == "opt-barrier" for c in module.computations for i in c.instructions)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("words", "tokens", "count"), [(301, 40, 1), (301, 400, 0), (31, 9, 0)])
def test_the_gradient_of_an_embedding(dtype, words, tokens, count):
    def gradient(table, ids, upstream):
        table.requires_grad_()
        return torch.autograd.grad(F.embedding(ids, table, padding_idx=2), table, upstream)[0]

    table, upstream = (torch.randn(rows, 8).to(dtype) for rows in (words, tokens))
    ids = torch.randint(words, (tokens,))
    found = gradient(*map(xla, (table, ids, upstream)))
    assert barriers(found) == count
    assert_close(found, gradient(table.float(), ids, upstream.float()).to(dtype))


def test_a_table_of_another_number_and_one_of_data():
    rows, ids, data = torch.randn(5, 8), torch.randint(200, (5,)), torch.randn(200, 8)
    for table, count in (torch.full((200, 8), 1.0, device="xla"), 1), (xla(data), 0):
        found = table.index_add(0, xla(ids), xla(rows))
        assert barriers(found) == count
        assert_close(found, table.cpu().index_add(0, ids, rows))


def test_a_number_keeps_the_rounding_of_its_casts():
    def scatter(ids, rows):
        table = torch.full((200, 8), 2.7, device=rows.device).long().float()
        return table.index_add(0, ids, rows)

    ids, rows = torch.randint(200, (5,)), torch.randn(5, 8)
    assert_close(torch.compile(scatter)(xla(ids), xla(rows)), scatter(ids, rows))
