"""torch_xla 2.9 leaves the operands of many elementwise operators to XLA's rules for mixed types.

Those are not PyTorch's. A float32 is compared with a Python number in float64, so that `x == 0.1`
is never true; `maximum` of uint8 and int8 has the wrong dtype; `sin` of a bool fails. The hash
of a `cat` leaves out its dtype, which an empty operand can decide.
"""

from torch_xla_triton import _tensors, dispatch
from torch_xla_triton._tensors import Promotion

_OPERAND_NAMES = [
    "self",
    "other",
    "exponent",
    "min",
    "max",
    "tensor1",
    "tensor2",
    "target",
    "end",
    "weight",
]

_OPERATORS = {
    Promotion.TO_COMMON: """
        eq.Scalar eq.Tensor ne.Scalar ne.Tensor lt.Scalar lt.Tensor le.Scalar le.Tensor gt.Scalar
        gt.Tensor ge.Scalar ge.Tensor maximum minimum clamp.Tensor clamp_min.Tensor clamp_max.Tensor
        remainder.Scalar remainder.Tensor fmod.Scalar fmod.Tensor bitwise_and.Tensor
        bitwise_or.Tensor bitwise_xor.Tensor bitwise_left_shift.Tensor bitwise_right_shift.Tensor
        where.self addcmul addcdiv mse_loss smooth_l1_loss pow.Scalar pow.Tensor_Tensor
        lerp.Tensor
    """,
    Promotion.TO_FLOAT: """
        acos acosh asin asinh atan atanh atan2 cos cosh sin sinh tan tanh erf erfc erfinv exp expm1
        isnan log log2 log10 log1p logit logsumexp reciprocal rsqrt sigmoid sqrt xlogy.Tensor
    """,
    # A limit that the dtype cannot hold is an error, as on CUDA.
    Promotion.OF_TENSORS: "clamp",
    # With floats, CUDA keeps a number in float32 until it rounds the result.
    Promotion.OF_INTEGERS: "add.Tensor sub.Tensor rsub.Scalar rsub.Tensor",
}
# torch_xla rounds their numbers to the tensor's 16 bits, so that 1.003 - 1 is zero.
_SUMS = "add.Scalar add.Tensor sub.Scalar sub.Tensor rsub.Scalar rsub.Tensor"


def install() -> None:
    for name in _SUMS.split():
        _tensors.add_numbers_in_float32(name)
    _tensors.wrap_casts_to_bytes()
    _tensors.promote_concatenations()
    _tensors.clamp_to_infinities()
    for promotion, names in _OPERATORS.items():
        for name in names.split():
            arguments = dispatch.find(name)._schema.arguments
            operands = [i for i, each in enumerate(arguments) if each.name in _OPERAND_NAMES]
            _tensors.promote_operands(name, promotion, operands)
