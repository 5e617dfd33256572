"""What the sweep leaves out, and the differences from the CPU that are no faults."""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

# These run only on CUDA or on sparse tensors, or have tests of their own.
LEFT_OUT = "jiterator* sparse* to_sparse *attention*"


class Known(NamedTuple):
    """All but the reason are lists of patterns, in which ? can stand for a space."""

    reason: str
    operators: str
    inputs: str = "*"
    faults: str = "value gradient NaN*"
    details: str = "*"


KNOWN = [
    Known(
        "The results are random, or not initialized.",
        "*empty* resize_ resize_as_ rand* bernoulli cauchy exponential geometric log_normal"
        " multinomial normal* uniform *dropout* *rrelu *_lowrank *fractional_max_pool*",
        faults="value gradient NaN* sign*",
    ),
    Known(
        "Of equal values, any may be chosen, and `sorted=False` allows any order.",
        "topk kthvalue sort *median* mode",
        details="*value?1?has* *gradient?0?has* *sorted=False* *aten.topk*",
    ),
    Known("Likewise.", "argsort", details="*stable=False*"),
    Known(
        "Of several values for one position, any may be written.",
        "*max_unpool?d",
        "special extreme round tensors",
    ),
    Known(
        "0.0 and -0.0 are equal, so either is their maximum. PyTorch's own kernels disagree.",
        "max*.binary min*.binary maximum minimum fmax fmin clamp* *relu *relu6 *hardtanh"
        " *softshrink",
        faults="sign*",
    ),
    Known(
        "XLA drops a constant zero from a sum, so the result is 0.0 or -0.0 as the other term is.",
        "*",
        faults="sign*",
        details="aten.add.* aten.sub.* aten.rsub.*",
    ),
    Known(
        "Likewise, as an uploaded 0 is a constant.",
        "add sub rsub __radd__ __rsub__",
        faults="sign*",
    ),
    Known(
        "The last bit of a float32 function, which a difference or a float64 `out` shows.",
        "special.ndtr special.entr special.i[01]*",
        faults="value",
        details="(int64*",
    ),
    Known("A result that underflows may lose its sign.", "*logsigmoid", "extreme", "sign*"),
    Known(
        "A cast of a float that the integer cannot hold is undefined.",
        "byte char short int long masked.logsumexp",
        "special extreme",
    ),
    Known("Likewise.", "select_scatter", "tensors", details="(uint8*float*"),
    Known(
        "Which of NaN and infinity comes out of infinite terms depends on their order.",
        "*_mean* *norm* cov corrcoef *prod *_loss lerp *interpolate* *upsample* cdist *div*",
        "special extreme round",
        "NaN*",
    ),
    Known(
        "Huge terms cancel, so the sum depends on their order. It does on the CPU too.",
        "*.hinge_embedding_loss",
        "extreme",
        "value",
        "*reduction=sum*",
    ),
    Known(
        "A function has no slope at a NaN or an infinity, and the CPU and CUDA disagree on it.",
        "*hardswish *hardshrink *softshrink *hardtanh *.elu *.[cs]elu logit *prod *pdist",
        "special",
        "gradient NaN*",
    ),
    Known(
        "An infinite weight times the zeros of padding or dilation is NaN, in some algorithms.",
        "*conv*",
        "special",
    ),
    Known(
        "The result for a matrix that is singular or not finite is undefined.",
        "linalg.* *svd* *cholesky* lu* *qr* *inverse *det triangular_solve norm.nuc *matrix_exp",
        "special extreme round",
    ),
    Known(
        "What an infinity makes of a transform depends on the algorithm.", "fft.* *stft", "special"
    ),
    Known(
        "The public functions pass no unknown mode or negative dimension. No kernel checks these.",
        "fft.* *stft",
        "aten",
        details="aten._fft_*],?-1,* aten._fft_*[[]-1],* aten._fft_*],?3,*",
    ),
    Known(
        "CUDA has no kernel for uint8, and the CPU's rounds after each side.",
        "*interpolate.bi* *upsample_bilinear",
        "tensors",
        "value",
        "(uint8*",
    ),
    Known("LAPACK ignores a cutoff above 1.", "linalg.lstsq*", "aten", details="*rcond=2.0*"),
    Known("The mean of nothing is undefined.", "*_margin_loss *.group_norm", "empty"),
    Known(
        "CUDA refuses two dtypes even in an empty product.",
        "linalg.pinv.singular",
        "tensors",
        "XLA?type",
    ),
    Known(
        "Padding that cuts off all of a side leaves the CPU's result unwritten.",
        "*pad.circular",
        "tensors",
        details="*,?1],?(-1,*",
    ),
    Known(
        "A point that is not finite, or is on the border, has no one value or slope.",
        "*grid_sample*",
        "special extreme round",
    ),
    Known(
        "At an infinity or a pole, the CPU's formula gives NaN or a huge number, not the limit.",
        "*polygamma* digamma special.zeta *ctc_loss",
        "special extreme round",
    ),
    Known("The CPU's `mode` sorts NaNs in no defined order.", "mode", "special"),
    Known(
        "The CPU's kernel skips a NaN.",
        "*.multi_margin_loss *.multilabel_margin_loss",
        "special",
    ),
    Known(
        "PyTorch does not check these calls, which fit no forward pass or make no sense.",
        "*",
        "aten empty tensors",
        "value shape failed*",
        "aten.*_backward.*failed* aten.*_backward.*Error* aten.*_backward.*the?value?is*"
        " aten.nll_loss*_backward* aten.slice_backward*"
        " aten.smooth_l1_loss_backward*,?-*)?plain* *margin_loss*-1)?plain*",
    ),
    Known(
        "An unknown mode leaves the result unwritten.",
        "*grid_sample*",
        details="*,?-1,?[012],?[TF]* *,?[012],?-1,?[TF]* *,?[012],?3,?[TF]*",
    ),
    Known(
        "The CPU returns early for an empty input, whatever shape the result should have.",
        "addmv *pixel_unshuffle *pixel_shuffle",
        "empty tensors",
        "shape",
    ),
    Known(
        "PyTorch is dropping the rule that an `out=` of another shape is resized or kept.",
        "arange linspace* logspace* normal*",
        "tensors",
        "shape",
        "*)?out:*",
    ),
    Known(
        "A vector's sign is free.",
        "*svd* *eigh *eigvalsh *pinv* *_lowrank *norm* *rank* *cond",
        "aten",
        "value",
        "*_linalg_svd* *_linalg_eigh*",
    ),
    Known(
        "As on CUDA, saved statistics are float32, and are there in evaluation too.",
        "*native_*_norm* *.batch_norm *.layer_norm *.instance_norm",
        faults="shape",
        details="*the?value?is*",
    ),
    Known(
        "As on CUDA, points are rounded before they are truncated.",
        "linspace*",
        details="*dtype=torch.int*",
    ),
    Known("A check on the device has its own words.", "*", "refused", "error", "*It?was?called*"),
    Known("CUDA takes these dtypes.", "abs *softsign histc nansum trace", "invalid", "accepted"),
    Known(
        "Only the values are wrong, and the sweep does not read these results.",
        "masked_scatter _segment_reduce* linalg.tensorsolve linalg.tensorinv",
        "invalid",
        "accepted",
    ),
    Known(
        "PyTorch fails to broadcast with `equal_nan`, which is its own fault.",
        "isclose",
        "invalid",
        "accepted",
        "*equal_nan=True*",
    ),
    Known(
        "cuDNN's path refuses such a bias, and only some of the CPU's do.",
        "*conv_transpose?d",
        "invalid",
        "rejected",
        "*bias?type*",
    ),
    Known(
        "Private operators are not checked.",
        "*_backward* _unsafe_*",
        "invalid",
        "accepted",
    ),
    Known(
        "No trial finds these, since the operator has no miniature or is rewritten before it.",
        "*pool?d *pad.replicate_negative *ctc_loss lu_solve lu_unpack linalg.l*_solve mvlgamma*",
        "invalid",
        "accepted",
    ),
    Known(
        "Likewise, for an `out` or a memory format.",
        "*",
        "invalid",
        "accepted",
        "*TensorAccessor* *out:?expected?src* *matrix_rank:* *to?use?channels_last*",
    ),
]


def _matches(text, patterns):
    return any(fnmatchcase(text, pattern) for pattern in patterns.split())


def is_left_out(name):
    return _matches(name, LEFT_OUT)


def _pools_past_the_image(call, rank):
    """A window of only padding has such a position, and the CPU's backward pass writes there."""
    pool = getattr(torch.nn.functional, f"max_pool{rank}d")
    try:
        places = pool(*call.args, **call.kwargs | {"return_indices": True})[1]
    except (RuntimeError, TypeError, IndexError):
        return False
    return (places >= call.args[0].shape[-rank:].numel()).any()


def is_undefined(call):
    """Whether PyTorch neither refuses the call nor gives it a meaning. It is not run on the CPU."""
    tensors = call.tensors()
    if call.operator.name == "lu_unpack" and len(tensors) > 1 and tensors[0].dim() > 1:
        # With pivots that do not fit, the CPU's kernel corrupts the heap.
        factors, pivots = tensors[:2]
        fits = pivots.shape == (*factors.shape[:-2], min(factors.shape[-2:]))
        return not fits and all(call.args[3:4])
    if call.operator.name == "linalg.ldl_solve" and len(tensors) > 2:
        # It reads past the end of a batch of factors that is smaller than that of the right sides.
        return tensors[0].shape[:-2].numel() < tensors[2].shape[:-2].numel()
    if "batch_norm" in str(call.operator.name) and tensors and tensors[0].dim() > 1:
        # So do weights or statistics that do not fit the channels, except in the public function.
        is_public = call.operator.name == "nn.functional.batch_norm"
        others = [each for each in call.args[1:5] if torch.is_tensor(each)]
        return not is_public and any(each.numel() != tensors[0].size(1) for each in others)
    if pooling := re.match(r"(?:nn\.functional\.)?max_pool(\d)d", str(call.operator.name)):
        return _pools_past_the_image(call, int(pooling[1]))
    if call.kwargs.get("dtype") is torch.int32 and tensors and tensors[0].is_floating_point():
        # A cast of a float that the integer cannot hold.
        return not (tensors[0].double().abs() < 2**31).all()
    return False


def explains(finding):
    texts = finding.operator, finding.inputs, finding.fault, finding.detail
    return any(all(map(_matches, texts, known[1:])) for known in KNOWN)
