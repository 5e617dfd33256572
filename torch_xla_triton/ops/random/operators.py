"""PyTorch's random operators.

torch_xla 2.9 draws 16-bit floats in their own precision, which loses rare events and gives ones and
infinities. It refuses masks, and takes other distributions from the CPU's generator.

Each function here gives bare values, and draws from the device's state. See Note [Random numbers].
"""

import functools
import math
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.dispatch import Stage, cpu_trips, declare, override
from torch_xla_triton.ops.random import distributions, rejection
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import random_state, xlac

Tensor = torch.Tensor

_for_checks = torch.Generator("cpu")


def _working(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _scalar(value: float, dtype: torch.dtype, like: Tensor) -> Tensor:
    return torch.full((), value, dtype=dtype, device=like.device)


def _sample(node: Function, like: Tensor, *parameters: Any, working: Any = None) -> Tensor:
    """Numbers among `parameters` become tensors. A complex result has two independent parts."""
    shape, dtype = tuple(like.shape), like.dtype
    if like.is_complex():
        shape, dtype = (*shape, 2), dtype.to_real()
    given = [
        _scalar(value, working or _working(dtype), like) if type(value) in (int, float) else value
        for value in parameters
    ]
    values = node(random_state.next_key(like.device), shape, dtype, *given)
    return torch.view_as_complex_copy(values) if like.is_complex() else values


def _neighbours(value: float, dtype: torch.dtype) -> list[float]:
    """The value of `dtype` that is nearest, between the one before and the one after."""
    nearest = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype)
    ways = torch.tensor([-math.inf, nearest.item(), math.inf], dtype=dtype, device="cpu")
    return nearest.nextafter(ways).tolist()


def _uniform(like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    low = _neighbours(low, like.dtype.to_real())[1]
    last, high, _ = _neighbours(high, like.dtype.to_real())
    # XLA may take a subnormal number for zero.
    last = min(last, -torch.finfo(like.dtype).tiny) if high == 0 else last
    return _sample(distributions.uniform, like, low, high - low, max(low, last))


def _normal(like: Tensor, mean: float = 0.0, spread: float = 1.0) -> Tensor:
    return _sample(distributions.normal, like, mean, spread * 0.5 ** (like.is_complex() / 2))


def _log_normal(like: Tensor, mean: float = 1.0, spread: float = 2.0) -> Tensor:
    return _sample(distributions.log_normal, like, mean, spread)


def _exponential(like: Tensor, rate: float = 1.0) -> Tensor:
    return _sample(distributions.exponential, like, rate)


def _cauchy(like: Tensor, median: float = 0.0, scale: float = 1.0) -> Tensor:
    return _sample(distributions.cauchy, like, median, scale)


def _geometric(like: Tensor, p: float) -> Tensor:
    working = None if like.is_floating_point() else torch.float64
    return _sample(distributions.geometric, like, -math.log1p(-p), working=working)


def _bernoulli(like: Tensor, p: float = 0.5) -> Tensor:
    return _sample(distributions.bernoulli, like, p, working=torch.float64)


def _bernoulli_of(like: Tensor, p: Tensor | None = None) -> Tensor:
    p = like if p is None else p
    if not p.is_floating_point() or like.is_complex():
        raise RuntimeError(f"bernoulli cannot draw {like.dtype} with probabilities of {p.dtype}.")
    if torch.broadcast_shapes(p.shape, like.shape) != like.shape:
        raise RuntimeError(
            f"bernoulli: p of shape {list(p.shape)} does not broadcast to {list(like.shape)}."
        )
    return _sample(distributions.bernoulli, like, p.to(like.device))


def _largest_integer(dtype: torch.dtype) -> int:
    """For a float, the largest up to which it holds every integer."""
    if dtype.is_floating_point:
        return int(2 / torch.finfo(dtype).eps)
    return 1 if dtype == torch.bool else torch.iinfo(dtype).max


def _integers(like: Tensor, low: int = 0, end: int | None = None) -> Tensor:
    last = _largest_integer(like.dtype) if end is None else end - 1
    if like.is_floating_point():
        if (low, end) == (-(1 << 63), None):
            last = (1 << 63) - 1
        # Rounding must not leave the range.
        low = math.ceil(min(n for n in _neighbours(low, like.dtype) if n >= low))
        last = math.floor(max(n for n in _neighbours(last, like.dtype) if n <= last))
    count = last - low + 1
    if (like.shape, like.dtype, count) == ((2,), torch.int32, 1 << 32):
        return distributions.seeds(random_state.next_key(like.device))
    bounds = map(random_state.signed, (low, count))
    return _sample(distributions.integers, like, *bounds, count > 1 << 32, working=torch.int64)


def _normal_of(mean: Tensor | float, spread: Tensor | float = 1.0) -> Tensor:
    tensors = [value for value in (mean, spread) if isinstance(value, Tensor)]
    if not isinstance(spread, Tensor) and not spread >= 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {spread}")
    if isinstance(spread, Tensor) and spread.is_complex():
        raise RuntimeError("normal expects standard deviation to be non-complex")
    dtype = tensors[0].dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"normal cannot draw {dtype}.")
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    device = next(tensor.device for tensor in tensors if storage.is_on_xla(tensor))
    like = torch.empty(shape, dtype=dtype, device=device)
    if dtype.is_complex:
        return _normal(like) * spread + mean
    given = (value.to(device) if isinstance(value, Tensor) else value for value in (mean, spread))
    return _sample(distributions.normal, like, *given)


def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    if weights.dim() not in (1, 2):
        raise RuntimeError("prob_dist must be 1 or 2 dim")
    if not weights.is_floating_point():
        raise RuntimeError(f"multinomial only supports floating-point dtypes, got: {weights.dtype}")
    if count <= 0:
        raise RuntimeError("cannot sample n_sample <= 0 samples")
    if weights.shape[-1] < (1 if replacement else count):
        raise RuntimeError(
            f"multinomial cannot sample {count} of {weights.shape[-1]} classes"
            + " without replacement" * (not replacement)
        )
    if not weights.numel():
        return weights.new_empty(0, count, dtype=torch.int64)
    node = distributions.choices if replacement and count > 1 else distributions.distinct_choices
    return node(random_state.next_key(weights.device), weights, count)


def _by_rejection(name: str, node: Function, *parameters: Tensor) -> Tensor:
    first = parameters[0]
    if not first.is_floating_point() or any(each.dtype != first.dtype for each in parameters):
        raise RuntimeError(f"{name} cannot draw {[each.dtype for each in parameters]}.")
    device = next(each.device for each in parameters if storage.is_on_xla(each))
    return node(random_state.next_key(device), *(each.to(device) for each in parameters))


def _checked(name: str, draw: Function) -> Function:
    """First draws one sample on the CPU, which raises for a bad parameter or dtype."""
    in_place = dispatch.find(name)

    def checked(like: Tensor, *numbers: Any) -> Tensor:
        sample = torch.empty(min(1, like.numel()), dtype=like.dtype, device="cpu")
        in_place(sample, *numbers, generator=_for_checks)
        return draw(like, *numbers) if like.numel() else like.clone()

    return checked


def _kernel(name: str, draw: Function) -> Function:
    """With a generator of its own, the operator runs on the CPU, since that generator is there."""
    arguments = dispatch.find(name)._schema.arguments
    names = [argument.name for argument in arguments if not argument.kwarg_only]
    position = names.index("generator") if "generator" in names else len(names)

    def kernel(*args: Any, generator: torch.Generator | None = None) -> Tensor:
        if len(args) > position:
            args, generator = args[:position], args[position]
        if generator is None:
            return storage.unwrap(draw(*args))
        return storage.unwrap(cpu_trips.run(name, *args, generator=generator))

    return kernel


def _in_place(kernel: Function) -> Function:
    return lambda tensor, *args, **kwargs: tensor.copy_(kernel(tensor, *args, **kwargs))


@override("randperm randperm.generator", Stage.IMPLEMENT, bare=True)
def _permutation(count: int, generator: torch.Generator | None = None, **options: Any) -> Tensor:
    """torch_xla would not draw from our random state."""
    dtype, device = options.get("dtype") or torch.int64, xlac.with_index(options["device"])
    if not 0 <= count <= _largest_integer(dtype) + 1:
        raise RuntimeError(f"randperm cannot order {count} numbers of {dtype}.")
    if generator is not None or not count:
        return torch.randperm(count, generator=generator, dtype=dtype, device="cpu").to(device)
    return distributions.permutation(random_state.next_key(device), count, dtype)


@override("rrelu_with_noise_functional", Stage.IMPLEMENT)
def _randomly_leaky(
    tensor: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """torch_xla would not draw from our random state."""
    if not training:
        return torch.nn.functional.leaky_relu(tensor, (lower + upper) / 2), noise.clone()
    slopes = torch.empty_like(tensor).uniform_(lower, upper, generator=generator)
    noise = torch.where(tensor <= 0, slopes, 1)
    return tensor * noise, noise


_CAUSE = "torch_xla would not draw from our random state, and its 16-bit draws lose rare events."


def _declare(name: str, draw: Function, in_place: str | None = None) -> None:
    kernel = override(name, Stage.IMPLEMENT, bare=True, cause=_CAUSE)(_kernel(name, draw))
    if in_place is not None:
        override(in_place, Stage.IMPLEMENT, bare=True, cause=_CAUSE)(_in_place(kernel))


def _declare_fill(name: str, in_place: str, draw: Function) -> None:
    _declare(name, _checked(in_place, draw), in_place)


_declare_fill("bernoulli.p", "bernoulli_.float", _bernoulli)
_declare_fill("cauchy", "cauchy_", _cauchy)
_declare_fill("exponential", "exponential_", _exponential)
_declare_fill("geometric", "geometric_", _geometric)
_declare_fill("log_normal", "log_normal_", _log_normal)
_declare_fill("normal_functional", "normal_", _normal)
_declare_fill("random", "random_", _integers)
_declare_fill("random.from", "random_.from", _integers)
_declare_fill("random.to", "random_.to", lambda like, end: _integers(like, 0, end))
_declare_fill("uniform", "uniform_", _uniform)
_declare("bernoulli", _bernoulli_of)
_declare("bernoulli.Tensor", _bernoulli_of, "bernoulli_.Tensor")
_declare("multinomial", _multinomial)
for _name in ("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor"):
    _declare(_name, _normal_of)
for _name, _node in {
    "_sample_dirichlet": rejection.dirichlet,
    "_standard_gamma": rejection.gamma,
    "binomial": rejection.binomial,
    "poisson": rejection.poisson,
}.items():
    _declare(_name, functools.partial(_by_rejection, _name, _node))

declare("bernoulli multinomial normal", layout="row_major")
declare("bernoulli.p rand_like randint_like randn_like", layout="like_input")
# These draw each part by itself. On the CPU they would not follow XLA's random state.
declare("normal normal_ normal_functional uniform uniform_ rand_like randn_like", complex="always")
