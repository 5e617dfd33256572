"""Checks `flex_attention` on XLA against the whole matrix of scores, in float64 on the CPU."""

import torch
from support import assert_close, counter
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def causal(b, h, q, k):
    return q >= k


def dense(query, key, value, score_mod=None, mask_mod=None):
    """The mods get whole tensors that broadcast. Gives the output, log-sums and greatest scores."""
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = query @ key.mT * query.shape[3] ** -0.5
    positions = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    if score_mod:
        scores = score_mod(scores, *positions).double()
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*positions), -torch.inf)
    is_blind = scores.isneginf().all(3)
    finite = scores.masked_fill(is_blind[..., None], 0)
    output = (finite.softmax(3) @ value).masked_fill(is_blind[..., None], 0)
    return output, finite.logsumexp(3).masked_fill(is_blind, -torch.inf), scores.amax(3)


def _loss(output, log_sums, weights):
    finite = torch.where(log_sums.isneginf(), 0, log_sums)
    return (output * weights.to(output)).sum() + (finite * weights[..., 0].to(finite)).sum()


def assert_near(actual, expected, tolerance):
    largest = expected.detach().nan_to_num(neginf=0).abs().max().item()
    assert_close(actual.float(), expected, atol=tolerance * max(largest, 1) / 2, rtol=tolerance)


def check(
    mods,
    *captured,
    queries=(2, 2, 40, 16),
    keys=None,
    value_size=None,
    dtype=torch.bfloat16,
    heads_last=(False, False),
    block_size=128,
    mask_shape=(None, None),
    attend=flex_attention,
    backward=True,
    is_fused=True,
):
    """`mods(*captured)` gives a `score_mod` and a `mask_mod`, either of which may be None."""
    keys = keys or queries
    shapes = queries, keys, (*keys[:3], value_size or keys[3])
    given = [torch.randn(shape).to(dtype).requires_grad_(backward) for shape in shapes]
    given += captured

    def moved(tensor, target):
        return tensor.detach().to(target).requires_grad_(tensor.requires_grad)

    on_xla = [moved(t, "xla") for t in given]
    on_cpu = [moved(t, torch.float64 if t.is_floating_point() else t.dtype) for t in given]
    query, key, value = (
        tensor.transpose(1, 2).contiguous().transpose(1, 2) if is_transposed else tensor
        for tensor, is_transposed in zip(on_xla, (*heads_last, heads_last[1]), strict=False)
    )
    score_mod, mask_mod = mods(*on_xla[3:])
    mask = mask_mod and create_block_mask(
        mask_mod, *mask_shape, queries[2], keys[2], "xla", block_size
    )
    fallbacks, request = counter("TritonAttentionFallbacks"), AuxRequest(lse=True, max_scores=True)
    output, statistics = attend(
        query, key, value, score_mod, mask, enable_gqa=True, return_aux=request
    )
    assert (counter("TritonAttentionFallbacks") == fallbacks) == is_fused
    assert output.dtype == dtype
    assert output.transpose(1, 2).is_contiguous() if heads_last[0] else output.is_contiguous()

    expected = dense(*on_cpu[:3], *mods(*on_cpu[3:]))
    pairs = list(zip((output, *statistics), expected, strict=True))
    if backward:
        weights = torch.randn(output.shape).to(dtype)
        _loss(output, statistics.lse, weights).backward()
        _loss(*expected[:2], weights).backward()
        for tensor, reference in zip(on_xla, on_cpu, strict=True):
            if reference.requires_grad:
                wanted = torch.zeros_like(reference) if reference.grad is None else reference.grad
                pairs.append((tensor.grad, wanted))
    for actual, wanted in pairs:
        assert_near(actual, wanted, TOLERANCES.get(dtype, 1e-4))
