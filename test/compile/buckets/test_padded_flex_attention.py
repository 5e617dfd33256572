"""`flex_attention` in a padded graph, whose padding is poisoned."""

import pytest
import torch
from padded_calls import assert_all_padded, padding_at_once, with_changing_sizes
from support import assert_close, counter
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention


def attend(query, key, value, bias, mask):
    output, statistics = flex_attention(
        *(query, key, value, lambda s, b, h, q, k: s * bias[q - k] + k / key.shape[2], mask),
        return_aux=AuxRequest(lse=True),
    )
    return output + statistics.lse[..., None]


def plain(query, key, value, bias, is_masked):
    q, k = torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
    scores = query @ key.mT / 4 * bias[q - k] + k / key.shape[2]
    scores = scores.masked_fill((k > q + 20) & is_masked, -torch.inf)
    return scores.softmax(3) @ value + scores.logsumexp(3, keepdim=True)


@pytest.mark.sweep
@pytest.mark.parametrize("is_masked", [False, True])
def test_changing_lengths_and_batch(is_masked):
    shapes = (3, 2, 37, 16), (3, 2, 50, 16), (3, 2, 50, 16), (53,)
    on_cpu = [torch.randn(shape, requires_grad=True) for shape in shapes]
    on_xla = [tensor.detach().to("xla").requires_grad_() for tensor in on_cpu]
    with_changing_sizes(on_xla, lambda tensor: [0, 2] if tensor.ndim == 4 else [0])
    mask = None
    if is_masked:
        mask = create_block_mask(lambda b, h, q, k: k <= q + 20, 3, None, 37, 50, "xla", 16)
        lists = [tensor for tensor in mask.as_tuple() if torch.is_tensor(tensor)]
        with_changing_sizes(lists, lambda tensor: [0, *range(2, tensor.ndim)])
    weights = torch.randn(shapes[0])
    with padding_at_once():
        actual = torch.compile(attend, fullgraph=True)(*on_xla, mask)
        grads = torch.autograd.grad(actual, on_xla, weights.to("xla"))
        assert_all_padded()
        assert not counter("TritonAttentionFallbacks")
    expected = plain(*on_cpu, is_masked)
    references = expected, *torch.autograd.grad(expected, on_cpu, weights)
    for result, reference in zip((actual, *grads), references, strict=True):
        assert_close(result, reference, atol=1e-3, rtol=1e-3)
