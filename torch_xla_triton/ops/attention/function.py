"""`flash_attention`: from the arguments that users give to those of the operator."""

import torch

from torch_xla_triton.launch import symbolic
from torch_xla_triton.ops import dropout, library
from torch_xla_triton.ops.attention import operators, validation
from torch_xla_triton.ops.attention.problem import Inputs, Settings
from torch_xla_triton.xla import sharding


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    heads_last: bool = False,
    sliding_window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    sequence_ids: torch.Tensor | None = None,
) -> torch.Tensor:
    """`scaled_dot_product_attention` in memory linear in the sequence length, and some more.

    Args:
        query: [batch, heads, query length, head size], in float16 or bfloat16, with a head size
            of up to 256. Under autocast, it is cast first, as are `key` and `value`.
        key: [batch, key heads, key length, head size].
        value: The same shape as `key`, except that its head size may differ.
        attn_mask: Broadcasts to [batch, heads, query length, key length]. Booleans are true where
            a query may see a key. Floats are added to the scores, and can have a gradient. A query
            that sees no key gives zeros. A mask of [batch, 1, 1, key length] is the cheapest.
        dropout_p: The probability that a weight is dropped.
        is_causal: Whether query i sees keys 0 to i only, whatever the two lengths are.
        scale: A positive factor for the scores. The default is 1 / sqrt(head size).
        enable_gqa: Whether consecutive query heads may share a key head.
        heads_last: A hint that the inputs are transposes of [batch, length, heads, head size]
            tensors, and that the result will be transposed back. It changes no value or shape,
            but saves XLA the transposing copies.
        sliding_window: Query i sees key j only if abs(i - j) is less than this.
        softcap: Scores become `softcap * tanh(score / softcap)`, before `attn_mask` is added.
        sinks: [heads]: one more score in each softmax, which has no value. It can have a gradient.
        sequence_ids: Integers, [batch, length], for packed sequences: a query sees only the keys
            that have its id.

    Returns:
        [batch, heads, query length, the head size of `value`], in the dtype of `query`.

    Example:
        >>> q, k, v = torch.randn(3, 1, 2, 40, 64, dtype=torch.bfloat16, device="xla")
        >>> torch_xla_triton.ops.flash_attention(q, k, v, is_causal=True).shape
        torch.Size([1, 2, 40, 64])
    """
    is_bias = attn_mask is not None and attn_mask.is_floating_point()
    return attend(
        *(query, key, value),
        mask=None if is_bias else attn_mask,
        bias=attn_mask if is_bias else None,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        heads_last=heads_last,
        sliding_window=sliding_window,
        softcap=softcap,
        sinks=sinks,
        sequence_ids=sequence_ids,
    )


@torch.compiler.allow_in_graph
def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    mask: torch.Tensor | None,
    bias: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    heads_last: bool,
    sliding_window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    sequence_ids: torch.Tensor | None = None,
) -> torch.Tensor:
    """`flash_attention`, with a boolean mask and a bias at once."""
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    validation.check_tensors(query, key, value, enable_gqa)
    validation.check_numbers(dropout_p, scale, sliding_window, softcap)
    validation.check_extras(query, key, mask, bias, sinks, sequence_ids)

    batch, heads, queries, head_size = query.shape
    # No query sees the keys after the last query's, which in a cache may hold anything.
    keys = min(queries, key.shape[2]) if is_causal else key.shape[2]
    if keys != key.shape[2]:
        key, value = key[:, :, :keys], value[:, :, :keys]
    mask, bias = (None if table is None else _as_table(table, keys) for table in (mask, bias))
    bits = []
    if dropout_p:
        shapes = (batch, heads, queries), (keys,)
        bits = [dropout.random_bits(shape, query.device) | 1 for shape in shapes]
    if sliding_window is not None and sliding_window >= torch.sym_max(queries, keys):
        sliding_window = None

    settings = Settings(
        scale=float(head_size**-0.5 if scale is None else scale),
        causal=bool(is_causal),
        window=None if sliding_window is None else int(sliding_window),
        softcap=None if softcap is None else float(softcap),
        dropout=float(dropout_p),
        heads_last=bool(heads_last),
        needs_bias_grad=bias is not None and library.needs_gradient(bias),
        # cuDNN adds up the queries' gradient with atomics.
        may_use_cudnn=torch.backends.cuda.cudnn_sdp_enabled()
        and not torch.are_deterministic_algorithms_enabled(),
        on_shards=sharding.are_shards(),
        always_base_2=symbolic.are_kept()
        and any(map(symbolic.is_symbolic, (batch, queries, keys))),
    )
    if heads_last:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    inputs = Inputs(query, key, value, mask, bias, sinks, sequence_ids, *bits)
    output, _ = operators.attend(*inputs, settings.to_json())
    return output.transpose(1, 2) if heads_last else output


def _as_table(table: torch.Tensor, keys: int) -> torch.Tensor:
    """With four dimensions and a column for each key, and not expanded along the others."""
    if table.ndim < 4:
        table = table[(None,) * (4 - table.ndim)]
    for dim, stride in enumerate(table.stride()[:3]):
        if stride == 0 and table.shape[dim] > 1 and not (table.requires_grad and table.is_leaf):
            table = table.narrow(dim, 0, 1)
    return table if table.shape[3] == keys else table[..., :keys].expand(-1, -1, -1, keys)
