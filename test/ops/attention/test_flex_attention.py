"""PyTorch's `flex_attention`: shapes, BlockMasks, and the ways to call it."""

import io
import re

import pytest
import torch
import torch_xla
from flex_reference import assert_near, causal, check, dense
from support import compilations, counter, pending_hlo
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

pytestmark = [
    pytest.mark.usefixtures("fresh_compiler", "full_precision"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]
sweep = pytest.mark.sweep
compiled = torch.compile(flex_attention, fullgraph=True)
both_ways = pytest.mark.parametrize("attend", [flex_attention, compiled], ids=["eager", "compiled"])


def only_causal():
    return None, causal


def biased_documents(bias, documents):
    return (
        lambda s, b, h, q, k: 3 * torch.tanh((s + bias[h, q - k]) / 3),
        lambda b, h, q, k: (q >= k) & (documents[b, q] == documents[b, k]),
    )


def random_documents(batch, length):
    return (torch.rand(batch, length) < 0.02).cumsum(1)


def randoms(*shape, dtype=torch.bfloat16):
    return [torch.randn(shape).to(dtype) for _ in range(3)]


def on_xla(tensors):
    return [tensor.to("xla") for tensor in tensors]


def exact(tensors):
    return [tensor.double() for tensor in tensors]


@both_ways
def test_grouped_heads_with_documents_and_a_learned_bias(attend):
    check(
        biased_documents,
        torch.randn(2, 150, requires_grad=True),
        random_documents(2, 150),
        queries=(2, 2, 150, 16),
        keys=(2, 1, 150, 16),
        heads_last=(True, True),
        block_size=64,
        mask_shape=(2, None),
        attend=attend,
    )


@sweep
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float32},
        {"dtype": torch.float16, "queries": (1, 2, 300, 128), "heads_last": (True, False)},
        {"queries": (1, 4, 70, 24), "keys": (1, 2, 200, 24), "heads_last": (False, True)},
        {"queries": (1, 1, 200, 160), "keys": (1, 1, 33, 160), "value_size": 8},
        {"queries": (1, 1, 40, 256), "dtype": torch.float32},
        {"queries": (3, 2, 40, 16), "keys": (1, 1, 50, 16), "mask_shape": (3, None)},
        {"queries": (1, 1, 300, 16), "block_size": 256},
        {"queries": (1, 1, 100, 16), "block_size": (16, 48)},
        {"queries": (1, 1, 1, 16)},
    ],
    ids=str,
)
def test_shapes_and_types(options):
    check(only_causal, **options)


@sweep
@both_ways
def test_no_mods(attend):
    check(lambda: (None, None), queries=(1, 2, 70, 16), keys=(1, 2, 130, 16), attend=attend)


@sweep
def test_queries_that_see_no_key():
    check(lambda: (None, lambda b, h, q, k: (q > 140) & (k < q - 150)), queries=(1, 1, 200, 16))


@pytest.mark.parametrize(
    ("queries", "mask_heads", "backward"),
    [
        (3, None, False),
        pytest.param(1, 4, True, marks=sweep),
        pytest.param(16, None, True, marks=sweep),
    ],
)
def test_a_few_queries_against_a_long_cache(queries, mask_heads, backward):
    def mods(offset, slopes):
        def is_near(b, h, q, k):
            return (k <= q + offset) & (q + offset - k < (200 + 100 * h if mask_heads else 400))

        return lambda s, b, h, q, k: s + slopes[h] * (k - q - offset), is_near

    check(
        *(mods, torch.tensor(900), torch.rand(4) / 50),
        queries=(1, 4, queries, 16),
        keys=(1, 2, 1100, 16),
        mask_shape=(None, mask_heads),
        backward=backward,
    )


def erfinv_of_scores(s, b, h, q, k):
    return torch.erfinv(torch.tanh(s) / 2)


@pytest.mark.parametrize(
    "score_mod", [None, pytest.param(erfinv_of_scores, marks=sweep)], ids=["fused", "unfused"]
)
def test_the_lists_of_blocks_decide_before_the_mask_mod(score_mod):
    tensors = randoms(1, 1, 48, 16)
    counts, indices = torch.tensor([[1, 0, 1], [0, 1, 1]]), torch.tensor([[2, 0, 1], [0, 2, 0]])
    indices = torch.stack([indices, 0 * indices, 0 * indices], 2)
    lists = [t[kind, None, None].int() for kind in range(2) for t in (counts, indices)]
    mask = BlockMask.from_kv_blocks(*on_xla(lists), 16, lambda b, h, q, k: k % 2 == 0)
    # 1 is a partial block, and 2 a full one.
    kinds = torch.tensor([[0, 0, 1], [0, 0, 2], [2, 1, 0]])
    expected = dense(
        *exact(tensors), score_mod, lambda b, h, q, k: kinds[q // 16, k // 16] > k % 2
    )[0]
    assert_near(compiled(*on_xla(tensors), score_mod, mask), expected, 3e-2)


@sweep
def test_hidden_blocks_are_not_read():
    query, key, value = randoms(1, 1, 256, 16)
    expected = dense(*exact([query, key[:, :, :100], value[:, :, :100]]))[0]
    key[:, :, 128:] = value[:, :, 128:] = torch.nan
    mask = create_block_mask(lambda b, h, q, k: k < 100, None, None, 256, 256, "xla")
    assert_near(flex_attention(*on_xla([query, key, value]), block_mask=mask), expected, 3e-2)


@sweep
@both_ways
def test_a_new_mask_compiles_nothing(attend):
    def step():
        tensors, documents = randoms(1, 1, 200, 16), random_documents(1, 200)
        mask_mod = biased_documents(None, documents.to("xla"))[1]
        mask = create_block_mask(mask_mod, 1, None, 200, 200, "xla")
        expected = dense(*exact(tensors), None, biased_documents(None, documents)[1])[0]
        assert_near(attend(*on_xla(tensors), block_mask=mask), expected, 3e-2)
        torch_xla.sync()
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return graphs, compilations(), counter("TritonKernelCompilations")

    step()
    assert step() == step() == step()


@sweep
@both_ways
def test_a_number_that_changes_compiles_no_more_kernels(attend):
    def step(window):
        def mods():
            return (
                lambda s, b, h, q, k: s + (q - k).clamp(0, window) * (1 / window),
                lambda b, h, q, k: (q - k).abs() < window,
            )

        check(mods, attend=attend, backward=False)
        return counter("TritonKernelCompilations")

    step(3)
    assert step(5) == step(9) == step(30)


@sweep
def test_no_array_has_a_place_for_each_score():
    length = 3 * 4096
    mask = create_block_mask(causal, None, None, length, length, "meta")
    lists = [torch.zeros_like(t, device="xla") for t in mask.as_tuple()[2:6]]
    mask = BlockMask.from_kv_blocks(*lists, mask_mod=causal)
    tensors = [t.requires_grad_() for t in on_xla(randoms(1, 1, length, 64))]
    output = flex_attention(*tensors, lambda s, b, h, q, k: s + (k - q) / 64, mask)
    hlo = pending_hlo(*torch.autograd.grad(output.sum(), tensors))
    assert hlo.count('custom_call_target="triton_kernel_call"') == 3
    assert not re.search(f"{length},{length}", hlo)


@pytest.mark.parametrize(
    ("attend", "given", "result"),
    [
        (compiled, torch.bfloat16, torch.bfloat16),
        (flex_attention, torch.float32, torch.bfloat16),
        pytest.param(compiled, torch.float32, torch.float32, marks=sweep),
    ],
)
def test_autocast_casts_only_an_uncompiled_call_as_on_cuda(attend, given, result):
    tensors = randoms(1, 1, 40, 16, dtype=given)
    with torch.autocast("xla", torch.bfloat16):
        output = attend(*on_xla(tensors))
    assert output.dtype == result
    assert_near(output, dense(*exact(tensors))[0], 3e-2)


@sweep
@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mod_that_cannot_be_translated_is_not_fused(attend, dtype):
    with torch.autocast("xla", torch.bfloat16, enabled=dtype == torch.bfloat16):
        check(lambda: (erfinv_of_scores, causal), dtype=dtype, attend=attend, is_fused=False)


@sweep
@pytest.mark.parametrize(
    "options", [{"dtype": torch.float64}, {"block_size": 8}, {"queries": (1, 1, 8, 320)}], ids=str
)
def test_calls_that_are_not_fused(options):
    check(only_causal, **options, is_fused=False)


@sweep
@both_ways
def test_a_captured_gradient_takes_no_atomics_in_deterministic_mode(attend):
    bias, documents = torch.randn(2, 40, requires_grad=True), random_documents(2, 40)
    torch.use_deterministic_algorithms(True)
    try:
        options = {"dtype": torch.float32, "mask_shape": (2, None), "is_fused": False}
        check(biased_documents, bias, documents, attend=attend, **options)
    finally:
        torch.use_deterministic_algorithms(False)


@sweep
@pytest.mark.parametrize("is_compiled", [False, True])
def test_in_a_checkpoint(is_compiled):
    def attend(*args, **kwargs):
        return checkpoint(flex_attention, *args, **kwargs, use_reentrant=False)

    captured = torch.randn(2, 40, requires_grad=True), random_documents(2, 40)
    attend = torch.compile(attend) if is_compiled else attend
    check(biased_documents, *captured, mask_shape=(2, None), attend=attend)


@sweep
@both_ways
def test_in_inference_mode(attend):
    with torch.inference_mode():
        captured = torch.randn(2, 40), random_documents(2, 40)
        check(biased_documents, *captured, mask_shape=(2, None), attend=attend, backward=False)


@sweep
def test_an_exported_program_holds_the_mods():
    def score_mod(s, b, h, q, k):
        return 2 * s + (k - q) / 8

    # PyTorch cannot save a program that makes its BlockMask, as a call without one does.
    mask = create_block_mask(causal, None, None, 40, 40, "xla")

    class Attention(torch.nn.Module):
        def forward(self, query, key, value):
            return flex_attention(query, key, value, score_mod, mask)

    tensors, file = randoms(1, 2, 40, 16), io.BytesIO()
    torch.export.save(torch.export.export(Attention(), tuple(on_xla(tensors))), file)
    given, references = ([t.requires_grad_() for t in way(tensors)] for way in (on_xla, exact))
    output = torch.export.load(io.BytesIO(file.getvalue())).module()(*given)
    expected = dense(*references, score_mod, causal)[0]
    assert_near(output, expected, 3e-2)
    grads = (
        torch.autograd.grad(output.sum(), given),
        torch.autograd.grad(expected.sum(), references),
    )
    for grad, reference in zip(*grads, strict=True):
        assert_near(grad, reference, 3e-2)


@sweep
def test_a_gradient_needs_the_lists_of_queries():
    lists = torch.ones(1, 1, 1, dtype=torch.int32), torch.zeros(1, 1, 1, 1, dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(*on_xla(lists), seq_lengths=(40, 40), compute_q_blocks=False)
    tensors = [t.requires_grad_() for t in on_xla(randoms(1, 1, 40, 16))]
    with pytest.raises(RuntimeError, match="q_indices is None"):
        flex_attention(*tensors, block_mask=mask)
