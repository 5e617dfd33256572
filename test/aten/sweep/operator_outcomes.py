"""What a call gives, and how that differs from what it gives on the CPU."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Relative to each element, and to the largest one.
TOLERANCES = {
    torch.float64: (1e-9, 1e-11),
    torch.float32: (2e-4, 2e-5),
    torch.float16: (4e-3, 2e-3),
    torch.bfloat16: (3e-2, 1.6e-2),
}
_WIDER = dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float64)


def _tensors_in(results):
    numbers = tree_map_only((bool, int, float), torch.tensor, results)
    return [leaf for leaf in tree_leaves(numbers) if torch.is_tensor(leaf)]


def _weights(like):
    weights = (torch.arange(like.numel()) * 5 % 13 - 4.5) / 4
    weights = weights + 1j * weights.flip(0).square() if like.is_complex() else weights
    return weights.view(like.shape).to(like.dtype).to(like.device)


def summary(error):
    return " ".join(str(error).split())[:200]


def outcome(call, device, dtypes=None):
    """Under "value" the results, and under "gradient" those of their weighted sum.

    If either raises, the message is under "error".
    """
    found = {}
    try:
        call = call.to(device, dtypes)
        results = call()
        # The sample's own function drops the signs of eigenvectors and singular vectors.
        has_signs = str(call.operator.name).endswith(("svd", "eigh"))
        values = call.differentiable(results) if has_signs else results
        found["value"] = [each.detach().clone() for each in _tensors_in(values)]
        if inputs := [tensor for tensor in call.tensors() if tensor.requires_grad]:
            ends = [end for end in _tensors_in(call.differentiable(results)) if end.requires_grad]
            weights = list(map(_weights, ends))
            gradients = torch.autograd.grad(ends, inputs, weights, materialize_grads=True)
            found["gradient"] = [gradient.detach().clone() for gradient in gradients]
    except Exception as error:
        found["error"] = summary(error)
    return found


def on_cpu(outcomes):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().resolve_conj(), outcomes)


def _are_close(ours, theirs, call, part, slack=0):
    """`slack` is a further error that each element may have."""
    if not (ours.is_floating_point() or ours.is_complex()):
        return ours == theirs
    dtypes = [ours.dtype.to_real(), *(tensor.dtype for tensor in call.tensors())]
    relative, of_largest = max(TOLERANCES.get(dtype, (0, 0)) for dtype in dtypes)
    ours, theirs = (each.to(ours.dtype).to(torch.complex128) for each in (ours, theirs))
    sizes = theirs.abs().nan_to_num(0, 0)
    is_by_itself = (call.is_elementwise and part == "value") or not sizes.numel()
    largest = 1e-3 if is_by_itself else max(sizes.max().item(), 0.1)
    are_close = torch.isclose(ours, theirs, relative, of_largest * largest, equal_nan=True)
    return are_close | ((ours - theirs).abs() <= slack)


def _are_right(ours, theirs, call, part, number):
    """As the CPU's result, or as near to the exact one. CUDA's counts too, where there is one."""
    are_right = _are_close(ours, theirs, call, part)
    for device, dtypes in ("cpu", _WIDER), *[("cuda", None)] * torch.cuda.is_available():
        others = [] if are_right.all() else on_cpu(outcome(call, device, dtypes)).get(part, [])
        if number < len(others) and (other := others[number]).shape == ours.shape:
            errors = (other - theirs).abs().nan_to_num(0, 0) if ours.is_floating_point() else None
            if errors is not None and not call.is_elementwise:
                errors = errors.max()
            are_right |= _are_close(ours, other, call, part, 0 if errors is None else 4 * errors)
    return are_right


def difference(call, ours, theirs):
    """The fault and an example of it, or None."""
    for part in (part for part in ("value", "gradient") if part in ours and part in theirs):
        forms = [
            [f"{each.dtype}{[*each.shape]}" for each in found[part]] for found in (ours, theirs)
        ]
        if forms[0] != forms[1]:
            return "shape", f"the {part} is {forms[0]}, not {forms[1]}"
        for number, (our, their) in enumerate(zip(ours[part], theirs[part], strict=True)):
            fault, are_wrong = part, ~_are_right(our, their, call, part, number)
            if not our.is_floating_point():
                pass
            elif not are_wrong.any() and call.is_elementwise and part == "value":
                fault = "sign of zero"
                are_wrong = (our == 0) & (their == 0) & (our.signbit() != their.signbit())
            elif not (our.isfinite() | their.isfinite())[are_wrong].any():
                fault = "NaN or infinity"
            if are_wrong.any():
                inputs = [each for each in call.tensors() if each.shape == our.shape][:3]
                our, their, *inputs = (_some(each, are_wrong) for each in (our, their, *inputs))
                where = f"{int(are_wrong.sum())} of {are_wrong.numel()}, for {' '.join(inputs)}"
                return fault, f"{part} {number} has {our}, not {their}, at {where}"
    return ("error", ours["error"]) if "error" in ours and "error" not in theirs else None


def _some(tensor, mask):
    numbers = tensor.flatten().tolist()
    chosen = [numbers[position] for position in mask.flatten().nonzero()[:4, 0].tolist()]
    return f"[{', '.join(f'{n:.11g}' if isinstance(n, float) else str(n) for n in chosen)}]"
