"""Repairs of torch_xla's operators."""

import functools

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.aten import (
    activations,
    arithmetic,
    diagonals,
    edge_cases,
    einsum,
    extremes,
    factorizations,
    fallbacks,
    float8,
    gelu,
    indexing,
    max_pooling,
    nll_loss,
    packed_sequences,
    ranges,
    reductions,
    resampling,
    retyping,
    shared_buffers,
    slices,
    special_values,
    strided,
)
from torch_xla_triton.dispatch import promotion, scalars, shape_checks, widening
from torch_xla_triton.ops import max_pool_calls, normalization
from torch_xla_triton.xla import graph_hashes, xlac


def install() -> None:
    _repair_operators()
    _check_shapes()
    _repair_arithmetic()
    for name, kind in graph_hashes.INCOMPLETE_NODES.items():
        wrap(xlac.BINDINGS, name, graph_hashes.hash_arguments, kind)


def _repair_operators() -> None:
    dispatch.wrap("slice_copy.Tensor", "Functionalize", slices.take)
    for name in ("slice_scatter", "slice_scatter.out"):
        dispatch.wrap(name, "Functionalize", slices.put)
    for name in ("diagonal_copy", "diagonal"):
        dispatch.implement(name, diagonals.take)
    dispatch.implement("diagonal_scatter", diagonals.put)
    dispatch.implement("as_strided_copy", strided.take)
    dispatch.implement("as_strided_scatter", strided.put)
    dispatch.wrap("as_strided_copy", "Functionalize", strided.take_from_memory)
    dispatch.wrap("as_strided_scatter", "Functionalize", strided.put_in_memory)
    dispatch.implement("view_copy.dtype", retyping.view_as_type)
    dispatch.wrap("einsum", "AutogradXLA", einsum.laid_out)
    dispatch.wrap("copy", "XLA", shared_buffers.copy)

    dispatch.wrap("full", "XLA", float8.create)
    dispatch.wrap("fill_.Scalar", "XLA", float8.fill)
    dispatch.wrap("constant_pad_nd", "XLA", float8.pad)
    for name, wrapper in indexing.WRAPPERS.items():
        dispatch.wrap(name, "XLA", wrapper)
    for name, function in activations.KERNELS.items():
        dispatch.implement(name, function)
    dispatch.reroute("selu", activations.selu)
    dispatch.wrap("_pack_padded_sequence", "Functionalize", packed_sequences.pack)
    for name, wrapper in extremes.WRAPPERS.items():
        dispatch.wrap(name, "XLA", wrapper)
    for name in ("count_nonzero", "count_nonzero.dim_IntList"):
        dispatch.implement(name, reductions.count_nonzero)
    for name in reductions.OVER_DIMENSIONS:
        dispatch.wrap(name, "XLA", reductions.over_dimensions)
    dispatch.wrap("linalg_vector_norm", "XLA", reductions.vector_norm)
    for name in ("Scalar", "ScalarOpt_dim", "ScalarOpt_dtype", "ScalarOpt_dim_dtype"):
        dispatch.implement(f"norm.{name}", reductions.norm)
    for name in ("nll_loss", "nll_loss2d"):
        dispatch.wrap(f"{name}_forward", "XLA", nll_loss.forward)
        dispatch.wrap(f"{name}_backward", "XLA", nll_loss.backward)
    dispatch.reroute("pdist", reductions.pairwise_distances)
    dispatch.implement("_pdist_forward", reductions.pairwise_distances)
    for name, wrapper in (*factorizations.WRAPPERS.items(), *edge_cases.WRAPPERS.items()):
        dispatch.wrap(name, "XLA", wrapper)
    for name in edge_cases.PADS:
        dispatch.reroute(name, functools.partial(edge_cases.pad_or_crop, name))
    for overload, with_out in edge_cases.RANKS.items():
        dispatch.reroute(with_out, functools.partial(edge_cases.rank_into, overload))
    for overload, with_out in edge_cases.SPLITS.items():
        dispatch.reroute(with_out, functools.partial(edge_cases.count_pieces, overload))
    dispatch.wrap("erf", "XLA", gelu.erf)
    dispatch.wrap("gelu", "XLA", gelu.forward)
    dispatch.wrap("gelu_backward", "XLA", gelu.backward)
    for name in ("lerp.Scalar", "lerp.Tensor"):
        dispatch.wrap(name, "XLA", arithmetic.interpolate)
    for name in widening.OPERATORS:
        dispatch.wrap(name, "XLA", widening.in_float32)
    for name in ("_softmax", "_log_softmax"):
        dispatch.wrap(name, "XLA", widening.softmax)
    dispatch.wrap("binary_cross_entropy_with_logits", "XLA", widening.loss_of_logits)
    dispatch.wrap("convolution_backward_overrideable", "XLA", widening.convolution_backward)
    for name in ("index_put_", "_index_put_impl_"):
        dispatch.wrap(name, "XLA", widening.index_put)

    for name in ("native_batch_norm", "_native_batch_norm_legit"):
        dispatch.register(name, "XLA", normalization.batch_norm)
    dispatch.use_standard_gradient("native_layer_norm")
    dispatch.register("native_layer_norm", "XLA", normalization.layer_norm)
    dispatch.register("native_layer_norm_backward", "XLA", normalization.layer_norm_backward)
    for name in normalization.DECOMPOSED:
        dispatch.register(name, "XLA", normalization.decomposed(name))
    for name in widening.DECOMPOSED:
        dispatch.reroute(name, dispatch.decomposition(name))
    _repair_resampling()
    dispatch.reroute("_weight_norm_interface", dispatch.decomposition("_weight_norm_interface"))
    dispatch.implement("_chunk_cat", dispatch.decomposition("_chunk_cat"))
    dispatch.register("lift_fresh_copy", "XLA", torch.clone)  # A compiled `torch.tensor(...)`.
    fallbacks.add_primitive_cast()
    dispatch.wrap("addmm", "XLA", fallbacks.scaled_addmm)
    for name, function in fallbacks.missing_kernels().items():
        dispatch.implement(name, function)


def _repair_resampling() -> None:
    functions: dict[str, dispatch.Function] = {
        **{name: dispatch.decomposition(name) for name in resampling.DECOMPOSED},
        **{name: functools.partial(resampling.resize, name) for name in resampling.RESIZES},
        **{f"avg_pool{rank}d": functools.partial(resampling.average, rank) for rank in (2, 3)},
        "grid_sampler_2d": resampling.sample,
    }
    for name, function in functions.items():
        dispatch.reroute(name, function)
        if dispatch.has_kernel(name, "XLA"):
            dispatch.wrap(name, "XLA", functools.partial(resampling.also_with_out, function))
    dispatch.reroute("_adaptive_avg_pool2d", resampling.adaptive_average)
    dispatch.reroute("adaptive_avg_pool2d", resampling.global_average)
    for name, function in max_pooling.kernels().items():
        dispatch.implement(name, function)
    for rank in (2, 3):
        pool = functools.partial(max_pooling.without_positions, rank)
        dispatch.reroute(f"max_pool{rank}d", pool)
    dispatch.reroute("max_pool2d", max_pool_calls.max_pool2d)


def _check_shapes() -> None:
    for name in shape_checks.OPERATORS:
        dispatch.wrap(name, "XLA", functools.partial(shape_checks.check, name))


def _repair_arithmetic() -> None:
    for name in ("div.Tensor", "div.Tensor_mode"):
        dispatch.wrap(name, "XLA", arithmetic.divide)
    dispatch.implement("floor_divide", arithmetic.floor_divide)
    for overload in ("Scalar", "Tensor"):
        dispatch.implement(f"remainder.{overload}", arithmetic.remainder)
        dispatch.implement(f"__lshift__.{overload}", torch.bitwise_left_shift)
        dispatch.implement(f"__rshift__.{overload}", torch.bitwise_right_shift)
    for name in ("cumsum", "cumprod"):
        dispatch.wrap(name, "XLA", arithmetic.accumulate)
    dispatch.wrap("baddbmm", "XLA", arithmetic.scaled_products)
    dispatch.implement("trace", arithmetic.trace)
    dispatch.wrap("arange.start_step", "XLA", ranges.arange)
    dispatch.register("linspace", "XLA", ranges.linspace)
    dispatch.register("fft_fftfreq", "XLA", ranges.frequencies)
    for name in ("kaiser_window", "kaiser_window.periodic", "kaiser_window.beta"):
        dispatch.register(name, "XLA", ranges.kaiser_window)
    for name in special_values.DECOMPOSED:
        dispatch.implement(name, dispatch.decomposition(name))
    for name in ("sort", "sort.stable", "topk", "kthvalue"):
        dispatch.wrap(name, "XLA", special_values.in_order)
    for overload in ("Scalar", "Tensor_Scalar", "Tensor_Tensor"):
        dispatch.wrap(f"pow.{overload}", "XLA", arithmetic.power)
    dispatch.wrap("copy", "XLA", special_values.copy)
    promotion.install()
    scalars.install()
