"""Which rule of Note [Layouts] each of PyTorch's operators follows on CUDA."""

from typing import Any

import torch

from torch_xla_triton._tensors import Rule

LIKE_FACTORIES = (
    *("empty_like", "full_like", "ones_like", "zeros_like", "rand_like", "randn_like"),
    *("randint_like", "randint_like.low_dtype"),
)

_OPERATORS = {
    # Whatever their inputs.
    Rule.ROW_MAJOR: """
        _adaptive_avg_pool3d _adaptive_avg_pool3d_backward addbmm addmm _addmm_activation addmv
        alias_copy all amax amin aminmax _aminmax any argmax argmin as_strided_copy
        as_strided_scatter avg_pool3d avg_pool3d_backward baddbmm bernoulli bincount block_diag bmm
        bucketize _cdist_backward _cdist_forward _chunk_cat col2im _conj_copy _copy_from
        _copy_from_and_resize count_nonzero cross_entropy_loss cummax cummin cumprod cumsum
        detach_copy diag_embed diagonal_backward diagonal_copy dist dot embedding _embedding_bag
        _embedding_bag_forward_only embedding_dense_backward empty_like _euclidean_dist expand_copy
        gather glu_backward grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d
        grid_sampler_3d_backward _grouped_mm histc huber_loss_backward im2col index_add index_copy
        index_reduce index_select _int_mm isin kthvalue lift lift_fresh_copy linalg_cross
        linalg_vector_norm _local_scalar_dense _log_softmax _log_softmax_backward_data logcumsumexp
        logsumexp masked_fill masked_scatter masked_select max mean median min mm mode
        mse_loss_backward multinomial mv mvlgamma nanmedian nansum narrow_copy native_group_norm
        native_group_norm_backward native_layer_norm native_layer_norm_backward _neg_view_copy
        new_empty new_empty_strided new_full new_ones new_zeros nll_loss nll_loss2d_backward
        nll_loss2d_forward nll_loss_backward nll_loss_forward norm normal pdist _pdist_forward
        permute_copy pixel_shuffle pixel_unshuffle pow.Scalar prod reflection_pad1d
        reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward reflection_pad3d
        reflection_pad3d_backward renorm repeat repeat_interleave replication_pad1d
        replication_pad1d_backward replication_pad2d replication_pad2d_backward replication_pad3d
        replication_pad3d_backward _reshape_copy roll _safe_softmax _scaled_mm scatter scatter_add
        scatter_reduce searchsorted select_backward select_copy slice_backward slice_copy
        smooth_l1_loss_backward _softmax _softmax_backward_data split_copy split_with_sizes_copy
        squeeze_copy std std_mean sum t_copy take _to_cpu topk trace transpose_copy tril _trilinear
        triu unbind_copy unfold_backward unfold_copy _unique _unique2 unique_consecutive unique_dim
        unsafe_split unsafe_split_with_sizes _unsafe_view unsqueeze_copy upsample_linear1d
        upsample_nearest1d _upsample_nearest_exact1d var var_mean vdot view_as_complex_copy
        view_as_real_copy view_copy
    """,
    # Sorted by the inputs' strides, the first input first. So are all that are tagged pointwise.
    Rule.POINTWISE: """
        addr complex elu elu_backward floor_divide gelu gelu_backward hardshrink hardshrink_backward
        hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh_backward heaviside
        huber_loss leaky_relu leaky_relu_backward log_sigmoid_backward max.other min.other mish
        mse_loss polar _prelu_kernel _prelu_kernel_backward rsub smooth_l1_loss softplus
        softplus_backward softshrink softshrink_backward
    """,
    # As `torch.preserve_format` does.
    Rule.LIKE_INPUT: """
        bernoulli.p binary_cross_entropy binary_cross_entropy_backward clone copy diagonal_scatter
        dropout fill flip frexp full_like hardtanh index_fill index_put log_sigmoid_forward
        mish_backward nan_to_num native_dropout ones_like put rand_like randint_like randn_like
        select_scatter silu_backward slice_scatter sort _to_copy zeros_like
    """,
    # Channels last, if the first input looks so.
    Rule.INPUT_FORMAT: """
        _adaptive_avg_pool2d_backward adaptive_max_pool2d_backward avg_pool2d_backward
        constant_pad_nd max_pool2d_with_indices_backward max_pool3d_with_indices_backward
        native_batch_norm native_batch_norm_backward native_dropout_backward upsample_bicubic2d
        _upsample_bicubic2d_aa upsample_bilinear2d _upsample_bilinear2d_aa upsample_nearest2d
        upsample_nearest3d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_trilinear3d
    """,
    # The same, but unknown for an input in another order, which only some of their kernels keep.
    Rule.LIKE_INPUT_FORMAT: """
        adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d
        _batch_norm_no_update _batch_norm_with_update max_pool2d max_pool2d_with_indices max_pool3d
        max_pool3d_with_indices native_batch_norm _native_batch_norm_legit
        _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    """,
    # Channels last, if any input looks so.
    Rule.ANY_FORMAT: "_convolution convolution convolution_backward",
    # The same, if all do.
    Rule.COMMON_FORMAT: "cat",
    # As the operator's kernel for meta tensors says, unless the inputs are in row-major order.
    Rule.META: "glu index stack",
    # The same, whatever their order.
    Rule.ALWAYS_META: """
        cholesky cholesky_inverse cholesky_solve _fft_c2c _fft_c2r _fft_r2c linalg_cholesky_ex
        _linalg_det _linalg_eigh linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex
        linalg_ldl_solve linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_qr _linalg_slogdet
        _linalg_solve_ex linalg_solve_triangular _linalg_svd ormqr rot90 triangular_solve
    """,
    Rule.ALWAYS_UNKNOWN: "geqrf linalg_eig linalg_lstsq linalg_pinv nonzero nonzero_static",
}
RULES = {name: rule for rule, names in _OPERATORS.items() for name in names.split()}

# The arguments that decide, where they are not all the tensors in their order.
_DECIDING = {
    "convolution": ("input", "weight"),
    "convolution_backward": ("input", "weight"),
    "_convolution": ("input", "weight"),
    "leaky_relu_backward": ("self", "grad_output"),
    "log_sigmoid_backward": ("self", "grad_output"),
    "native_batch_norm_backward": ("input",),
    "_prelu_kernel_backward": ("self", "weight", "grad_output"),
    "rsub": ("other", "self"),
    "threshold_backward": ("self", "grad_output"),
}


def rule_of(schema: Any) -> tuple[Rule, tuple[str, ...]]:
    """An operator's rule, and the names of the arguments that decide. With no names, all do."""
    name = schema.name.removeprefix("aten::")
    overload = schema.overload_name.removesuffix("out").removesuffix("_")
    rule = RULES.get(f"{name}.{overload}", RULES.get(name))
    if rule is None:
        operator = torch._C._get_operation_overload(schema.name, schema.overload_name)
        rule = Rule.POINTWISE if torch.Tag.pointwise in operator[2] else Rule.UNKNOWN
    if rule not in (Rule.LIKE_INPUT, Rule.INPUT_FORMAT, Rule.LIKE_INPUT_FORMAT):
        return rule, _DECIDING.get(name, ())
    names = [argument.name for argument in schema.arguments]
    return rule, _DECIDING.get(name, ("self" if "self" in names else names[0],))
