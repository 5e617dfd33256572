"""Inline PTX for float32 functions gives the same on both back ends."""

import pytest
import torch
import triton
import triton.language as tl
from support import assert_close, xla

_SOFTPLUS = """{
    .reg .pred large;  // Where the function is the identity.
    setp.gt.f32 large, $1, 2.;
    @large mov.f32 $0, $1;
    @!large ex2.approx.ftz.f32 $0, $1;
    @!large add.f32 $0, $0, 0f3F800000;
    @!large lg2.approx.ftz.f32 $0, $0;
}"""


@triton.jit
def apply(x, out, TEXT: tl.constexpr):
    at = tl.arange(0, 32)
    values = tl.inline_asm_elementwise(TEXT, "=&r,r", [tl.load(x + at)], tl.float32, True, 1)
    tl.store(out + at, values)


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("tanh.approx.f32 $0, $1;", torch.tanh),
        ("fma.rn.f32 $0, $1, $1, -1.5;", lambda x: x * x - 1.5),
        (_SOFTPLUS, lambda x: torch.where(x > 2, x, (1 + x.exp2()).log2())),
    ],
    ids=["tanh", "fma", "predicates"],
)
def test_float32_arithmetic(text, reference):
    x, out = 2 * torch.randn(32), torch.empty(32, device="xla")
    apply[(1,)](xla(x), out, text)
    assert_close(out, reference(x), rtol=1e-3, atol=1e-4)
