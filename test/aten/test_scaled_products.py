"""`_scaled_mm` with a scale for each tensor."""

import pytest
import torch
from support import assert_close

from torch_xla_triton.aten import scaled_products

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def product_of_factors(scale):
    first, second = scaled_products.as_two_factors(scale.to("xla"))
    assert first.dtype == second.dtype == torch.bfloat16
    return first.cpu().float() * second.cpu().float()


def test_two_factors_come_near_any_scale():
    # The last is the significand that is farthest from every product.
    scales = torch.cat([(20 * torch.randn(40)).exp(), -torch.rand(3), torch.tensor([1.15561])])
    products = torch.stack([product_of_factors(scale) for scale in scales])
    torch.testing.assert_close(products, scales, rtol=3e-4, atol=0)


@pytest.mark.parametrize("scale", [0, 2**-40, 1, 3, -448, torch.inf, torch.nan])
def test_two_factors_keep_round_and_special_scales(scale):
    scale = torch.tensor(scale, dtype=torch.float32)
    torch.testing.assert_close(product_of_factors(scale), scale, rtol=0, atol=0, equal_nan=True)


def operands_and_product(dtypes, rows):
    left, right = torch.randn(rows, 256).to(dtypes[0]), torch.randn(144, 256).to(dtypes[1])
    scales = torch.rand(()) / 448, torch.rand(1) * 3
    expected = left.double() @ right.double().T * scales[0] * scales[1]
    return (left.to("xla"), right.to("xla").T, *(scale.to("xla") for scale in scales)), expected


@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E5M2, E4M3), (E5M2, E5M2)])
@pytest.mark.parametrize("rows", [1, 128, 203])
def test_a_result_in_bfloat16_is_rounded_once(dtypes, rows):
    operands, expected = operands_and_product(dtypes, rows)
    actual = torch._scaled_mm(*operands, out_dtype=torch.bfloat16).cpu()
    # A second rounding would make the error 1.4 times as large.
    assert (actual - expected).norm() < 1.15 * (expected.bfloat16() - expected).norm()


def test_the_form_for_cublas_is_the_same_product_on_any_back_end():
    operands, expected = operands_and_product((E5M2, E4M3), 128)
    actual = scaled_products.in_one_call(*operands, False)
    assert_close(actual, expected.bfloat16(), rtol=0, atol=0.02 * expected.abs().max().item())


def test_matrices_that_do_not_fit():
    (left, right, *scales), _ = operands_and_product((E4M3, E4M3), 16)
    with pytest.raises(RuntimeError, match=r"_scaled_mm cannot multiply \[16, 256\] by \[144, 256"):
        torch._scaled_mm(left, right.T, *scales, out_dtype=torch.bfloat16)
