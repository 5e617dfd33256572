"""`torch._grouped_mm` on XLA, against a loop over the groups in float64."""

import itertools

import pytest
import torch
import torch_xla
from support import assert_close, compilations, executions, xla

ENDS = [3, 3, 140, 150]


def by_loop(left, right, ends):
    spans = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    if right.ndim == 3:
        rest = left.new_zeros(len(left) - ends[-1], right.shape[2])
        return torch.cat([*(left[span] @ right[i] for i, span in enumerate(spans)), rest])
    if left.ndim == 3:
        return by_loop(right.mT, left.mT, ends).mT
    return torch.stack([left[:, span] @ right[span] for span in spans])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "shapes", [((160, 72), (4, 72, 24)), ((24, 160), (160, 136)), ((4, 24, 72), (72, 160))]
)
def test_values_and_gradients(shapes, transposed, dtype):
    left, right = (torch.randn(shape).to(dtype) for shape in shapes)
    stored = [left, right.mT.contiguous() if transposed else right]
    results, upstream = [], None
    for device in "cpu", "xla":
        inputs = [
            (t.double() if device == "cpu" else t.to(device)).requires_grad_() for t in stored
        ]
        factors = inputs[0], inputs[1].mT if transposed else inputs[1]
        if device == "cpu":
            output = by_loop(*factors, ENDS)
            upstream = torch.randn(output.shape).to(dtype)
        else:
            output = torch._grouped_mm(*factors, offs=xla(ENDS, torch.int32))
        results.append([output, *torch.autograd.grad(output, inputs, upstream.to(output))])
    torch_xla.sync()
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected, atol=1e-4, rtol=2**-7 if dtype == torch.bfloat16 else 1e-4)


@pytest.mark.usefixtures("clean_graph")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_new_routing_reads_and_compiles_nothing(mode):
    left, right = torch.randn(20, 16), torch.randn(3, 8, 16)
    counts = []
    for ends in [5, 9, 20], [0, 20, 20], [1, 2, 3]:
        inputs = left.to("xla"), right.to("xla")
        with mode():
            output = torch._grouped_mm(inputs[0], inputs[1].mT, xla(ends, torch.int32))
        torch_xla.sync()
        counts.append((compilations(), executions() - len(counts)))
        assert_close(output, by_loop(left, right.mT, ends))
    assert len(set(counts)) == 1


@pytest.mark.parametrize(
    ("right", "ends", "message"),
    [
        ((2, 4, 3), None, "takes `offs`"),
        ((2, 5, 3), [1, 2], "equal inner sizes"),
        ((2, 4, 3), [1, 2, 3], "has 3 groups"),
    ],
)
def test_bad_arguments(right, ends, message):
    with pytest.raises(RuntimeError, match=message):
        matrices = torch.randn(6, 4, device="xla"), torch.randn(right, device="xla")
        torch._grouped_mm(*matrices, ends and xla(ends, torch.int32))
