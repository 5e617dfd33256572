"""Saved programs, which must run in other processes and in every later release."""

import base64
import hashlib
import io
import json
import zlib
from pathlib import Path

import exported_model
import pytest
import torch
from support import add, assert_close, over, xla

from torch_xla_triton.launch import device

# Never remake it: it stands for the files that users have.
FORMAT_1 = Path(__file__).with_name("exported_format_1.pt2")
STORED_CALL = torch.ops.torch_xla_triton.stored_call.default
for_hopper = pytest.mark.skipif(device.gpu().capability != 90, reason="the file is for 9.0")


def reference(x):
    y = torch.tanh(2 * x * torch.linspace(-1, 1, 32)) + 0.25
    y[8:] = 3 * y[8:] + 0.5
    heads = (x + y).view(1, 1, 16, 32).bfloat16().float()
    return y, torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def check(results, x):
    expected = reference(x)
    assert_close(results[0], expected[0], atol=1e-5, rtol=1e-5)
    assert_close(results[1], expected[1], atol=4e-2, rtol=2e-2)


def saved(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return file


def test_a_process_that_has_never_seen_the_source(run_program, tmp_path):
    files = [tmp_path / "new.pt2", *[FORMAT_1] * (device.gpu().capability == 90)]
    torch.export.save(exported_model.export(), files[0])
    x = torch.randn(16, 32)
    torch.save(x, tmp_path / "x")
    run_program(
        f"""
        import sys, torch, torch_xla_triton
        torch_xla_triton.init()
        x = torch.load("{tmp_path}/x").to("xla")
        modules = [torch.export.load(file).module() for file in {list(map(str, files))}]
        torch.save([[part.cpu() for part in module(x)] for module in modules], "{tmp_path}/y")
        assert not {{"support", "exported_model"}} & set(sys.modules)
        """
    )
    for results in torch.load(tmp_path / "y"):
        check(results, x)


@for_hopper
def test_every_operator_of_format_1():
    """Commit a166b92 wrote this file, from exported_operations.py. Never remake it."""
    module = torch.export.load(FORMAT_1.with_stem("exported_format_1_operations")).module()
    x, targets = torch.randn(16, 32), torch.randint(32, (16,))
    with torch.no_grad():
        *launched, attended, rows, outer, loss, pooled, dropped = module(xla(x), xla(targets))
    check(launched, x)
    narrow, distance = x.bfloat16().float(), torch.arange(16)[:, None] - torch.arange(16)
    scores = 5 * torch.tanh(narrow @ narrow.T / 32**0.5 / 5)
    weights = scores.masked_fill((distance < 0) | (distance >= 4), -torch.inf).softmax(1)
    halves = narrow.view(2, 8, 32)
    assert_close(attended.view(16, 32), weights @ narrow, atol=4e-2, rtol=2e-2)
    assert_close(rows, (halves @ narrow.view(2, 32, 8)).view(16, 8), atol=4e-2, rtol=2e-2)
    assert_close(outer, halves.mT @ halves, atol=4e-2, rtol=2e-2)
    assert_close(loss, torch.nn.functional.cross_entropy(x, targets))
    assert_close(pooled, torch.nn.functional.max_pool2d(x.view(1, 2, 16, 16), 3, 2))
    is_kept = dropped.cpu() != 0
    assert 0.6 < is_kept.float().mean() < 0.9
    assert_close(dropped, x * is_kept / 0.75)


@pytest.mark.sweep
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("decomposed", [False, True])
def test_every_kind_of_export(strict, decomposed):
    program, x = exported_model.export(strict), torch.randn(16, 32)
    program = program.run_decompositions() if decomposed else program
    loaded = torch.export.load(saved(program))
    assert not any("exported." in str(node.target) for node in loaded.graph.nodes)
    check(loaded.module()(xla(x)), x)


def test_tensors_that_are_neither_parameters_nor_buffers():
    x, table = torch.randn(2, 4, 6)

    class Model(torch.nn.Module):
        def forward(self, x):
            out = torch.empty_like(x)
            over(add, x, x * self.row, self.table, out)
            return out

    model = Model()
    model.table, model.row = xla(table), xla(table)[1]
    program = torch.export.export(model, (xla(x),))
    for module in program.module(), torch.export.load(saved(program)).module(), model:
        assert_close(module(xla(x)), x * table[1] + table)


@for_hopper
def test_a_loaded_program_compiles_and_saves_again(fresh_compiler):
    module, x = torch.export.load(saved(torch.export.load(FORMAT_1))).module(), torch.randn(16, 32)
    with torch.no_grad():
        check(torch.compile(module, fullgraph=True)(xla(x)), x)


@for_hopper
def test_a_gradient_is_refused():
    _, attended = torch.export.load(FORMAT_1).module()(xla(torch.randn(16, 32)).requires_grad_())
    with pytest.raises(RuntimeError, match="in an exported program has no gradient"):
        attended.sum().backward()


def for_another_gpu(header):
    fields = json.loads(zlib.decompress(base64.b64decode(header["body"])))
    fields["kernel"]["capability"] = 75
    body = json.dumps(fields).encode()
    packed = base64.b64encode(zlib.compress(body)).decode()
    return header | {"body": packed, "checksum": hashlib.sha256(body).hexdigest()}


def with_one_letter_changed(header):
    body = header["body"]
    return header | {"body": body[:900] + "AB"[body[900] == "A"] + body[901:]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (for_another_gpu, r"'activate' was compiled for compute capability 7.5, but this device"),
        (lambda header: {"format": 2}, "in format 2, but this release .* up to 1. Upgrade"),
        (with_one_letter_changed, "'activate' is damaged"),
        (lambda header: header | {"body": header["body"][:100]}, "'activate' is damaged"),
        (lambda header: header | {"checksum": "0"}, "'activate' is damaged .its checksum"),
        (lambda header: [], "a Triton kernel is damaged"),
    ],
)
def test_a_file_that_cannot_run(change, message):
    program = torch.export.load(FORMAT_1)
    node = program.graph.find_nodes(op="call_function", target=STORED_CALL)[0]
    node.update_arg(1, json.dumps(change(json.loads(node.args[1]))))
    with pytest.raises(RuntimeError, match=message):
        program.module()(xla(torch.randn(16, 32)))


def test_attention_from_a_newer_format():
    x = torch.ones(1, 1, 16, 32, dtype=torch.bfloat16, device="xla")
    with pytest.raises(RuntimeError, match="holds attention in format 2"):
        torch.ops.torch_xla_triton.attention(x, x, x, *[None] * 6, '{"format": 2, "new": 1}')


@for_hopper
def test_other_types_are_refused():
    with pytest.raises(RuntimeError, match=r"'activate' was exported for torch\.float32 of shape"):
        torch.export.load(FORMAT_1).module()(xla(torch.randn(16, 32).double()))


def test_other_devices_are_refused():
    program = torch.export.load(FORMAT_1)
    node = program.graph.find_nodes(op="call_function", target=STORED_CALL)[0]
    with pytest.raises(RuntimeError, match="'activate' runs on XLA tensors, not on cpu"):
        STORED_CALL([torch.ones(1)], node.args[1])
