"""Launches under `torch.func`.

Note [Launches under vmap]

Under `vmap`, a tensor that looks like one example wraps one that holds them all. A launch takes the
wrappers off, and runs every example: in one launch if the grid has an axis to spare (see
kernel/mapped.py), and in one each otherwise. Two things would make that differ from a loop:

- An output from `torch.empty` has room for one example. If the mapped function made it, it is
  replaced in place by one with room for all.
- Examples may be interleaved in memory, as with `in_dims=1`, where a loop would have computed dense
  ones. The kernel gets dense copies, and their strides in place of the originals'.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._C import _functorch
from torch._functorch import vmap
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from triton.runtime import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton.kernel import arguments, mapped
from torch_xla_triton.kernel.compiled import Kernel
from torch_xla_triton.launch import device
from torch_xla_triton.launch.launcher import Launcher
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import graphs, xlac

is_active = torch._C._are_functorch_transforms_active
# For each level of vmap, the id of the last XLA tensor from before it.
_last_outer_tensor: dict[int, int] = {}


@patch(vmap, "_vmap_increment_nesting")
def note_entry(enter: Function) -> Function:
    """A launch under `vmap` has to know which tensors the mapped function has made itself."""

    def wrapper(*args: Any) -> int:
        level = enter(*args)
        has_xla = xlac.runtime_is_initialized()
        _last_outer_tensor[level] = (
            graphs.tensor_id(graphs.placeholder((), "f32")) if has_xla else 0
        )
        return level

    return wrapper


class _Examples(NamedTuple):
    """A tensor without its wrappers. `dims` has the dimension of the examples, for each level."""

    tensor: torch.Tensor
    dims: dict[int, int]

    @staticmethod
    def of(wrapped: torch.Tensor) -> "_Examples":
        *wrappers, tensor = layers(wrapped)
        own, dims = list(range(tensor.dim())), {}
        for layer in filter(_functorch.is_batchedtensor, reversed(wrappers)):
            dims[_functorch.maybe_get_level(layer)] = own.pop(_functorch.maybe_get_bdim(layer))
        return _Examples(tensor, dims)

    def one(self, indices: dict[int, int]) -> torch.Tensor:
        tensor = self.tensor
        for level, dim in sorted(self.dims.items(), key=lambda item: -item[1]):
            # With no examples at all, there is still a kernel to compile.
            index = indices.get(level, 0)
            tensor = (
                tensor.select(dim, index)
                if tensor.shape[dim]
                else tensor.sum(dim, dtype=tensor.dtype)
            )
        return tensor

    def steps(self, levels: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.tensor.stride(self.dims[n]) if n in self.dims else 0 for n in levels)

    @property
    def own_dims(self) -> list[int]:
        """One example's dimensions that are longer than 1, by descending stride."""
        tensor, mapped_dims = self.tensor, self.dims.values()
        dims = (d for d in range(tensor.dim()) if d not in mapped_dims and tensor.shape[d] > 1)
        return sorted(dims, key=lambda dim: -tensor.stride()[dim])

    @property
    def is_interleaved(self) -> bool:
        slowest = max(map(self.tensor.stride, self.own_dims), default=0)
        sizes, strides = self.tensor.shape, self.tensor.stride()
        return any(sizes[dim] > 1 and 0 < strides[dim] < slowest for dim in self.dims.values())

    def separated(self) -> "_Examples":
        own = self.own_dims
        order = [dim for dim in range(self.tensor.dim()) if dim not in own] + own
        copy = self.tensor.permute(order).clone(memory_format=torch.contiguous_format)
        return _Examples(copy.permute([order.index(dim) for dim in sorted(order)]), self.dims)


def layers(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """From the outermost wrapper to the plain tensor."""
    yield tensor
    while is_wrapper(tensor):
        yield (tensor := _functorch.get_unwrapped(tensor))


def is_wrapper(tensor: torch.Tensor) -> bool:
    return _functorch.is_batchedtensor(tensor) or _functorch.is_gradtrackingtensor(tensor)


def on_all_examples(function: Function, wrapped: torch.Tensor) -> torch.Tensor:
    """Calls `function` on the plain tensor. Its result has that shape, and no gradient."""
    *wrappers, tensor = layers(wrapped)
    with temporarily_clear_interpreter_stack():
        result = function(tensor)
    for layer in filter(_functorch.is_batchedtensor, reversed(wrappers)):
        dim, level = _functorch.maybe_get_bdim(layer), _functorch.maybe_get_level(layer)
        result = _functorch._add_batch_dim(result, dim, level)
    return result


def _first_example(value: Any) -> Any:
    return arguments.map_tensors(lambda tensor: _Examples.of(tensor).one({}), value)


def _count_aliases(tensor: torch.Tensor) -> int:
    block = tensor.untyped_storage()
    return torch._C._storage_Use_Count(block._cdata) - 1  # `block` is a use too.


def _applies(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return is_active() and any(
        map(storage.is_on_xla, arguments.tensors_in((*args, *kwargs.values())))
    )


def with_room_for_examples(like: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """A copy of `like` for each example that any of `inputs` has."""
    zero = functools.reduce(operator.or_, (t.new_zeros((), dtype=torch.bool) for t in inputs))
    return zero.new_empty(like.shape, dtype=like.dtype).copy_(like)


@patch(Autotuner, "_bench", outermost=True)
def tune_on_one_example(bench: Function) -> Function:
    """Under `vmap` the autotuner would get wrappers of all the examples, which it cannot time."""

    @functools.wraps(bench)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _applies(args, kwargs):
            return bench(self, *args, **kwargs)
        named = self.nargs
        with temporarily_clear_interpreter_stack():
            self.nargs = {name: _first_example(value) for name, value in named.items()}
            kwargs = {name: _first_example(value) for name, value in kwargs.items()}
            try:
                return bench(self, *(self.nargs[n] for n in self.arg_names[: len(args)]), **kwargs)
            finally:
                self.nargs = named

    return wrapper


@patch(TensorDescriptor, "__post_init__")
def check_one_example(check: Function) -> Function:
    """A descriptor's check asks for an address, which a tensor under `vmap` does not have."""

    def wrapper(self: Any) -> None:
        if not (is_active() and self.base.device.type == "xla"):
            return check(self)
        with temporarily_clear_interpreter_stack():
            check(_first_example(self))

    return wrapper


class TransformingLauncher(Launcher):
    """See Note [Launches under vmap]."""

    def launch(self, target: Any, grid: Any, fingerprint: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _applies(args, kwargs):
            return super().launch(target, grid, fingerprint, *args, **kwargs)

        with temporarily_clear_interpreter_stack(), torch.no_grad():
            kernel, grid = self._for_one_example(target, grid, args, kwargs)
        if kernel is None:
            return None  # One of Triton's hooks has cancelled the launch.
        bound = {} if target is kernel.compiled else arguments.bind(target, args, kwargs)
        values = tuple(bound.values()) or args
        options = {name: value for name, value in kwargs.items() if name not in bound}
        call = _MappedCall(kernel, values)
        with temporarily_clear_interpreter_stack(), torch.no_grad():
            for function, sizes, given in call.launches(target, grid):
                super().launch(function, sizes, None, *given, **options)
        return kernel.compiled

    def _for_one_example(
        self, target: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Kernel | None, Any]:
        kwargs = {name: _first_example(value) for name, value in kwargs.items()}
        compiled, bound = self.compile(target, grid, _first_example(args), kwargs, load=True)
        if compiled is None:
            return None, grid
        grid = grid(bound) if callable(grid) else grid
        launch = Launch.of(Kernel.of(compiled), grid, list(bound.values()))
        return launch.kernel, launch.grid


class _MappedCall:
    def __init__(self, kernel: Kernel, values: tuple[Any, ...]) -> None:
        self._kernel, self._values = kernel, values
        found = {leaf: arguments.tensor_in(leaf.pick(values)) for leaf in kernel.memory}
        self._tensors = {leaf: tensor for leaf, tensor in found.items() if tensor is not None}
        written = itertools.compress(kernel.memory, kernel.access.written)
        self._written = [leaf for leaf in written if leaf in self._tensors]
        self._check_gradients()
        self._counts = {
            level: examples.tensor.shape[dim]
            for examples in map(_Examples.of, self._tensors.values())
            for level, dim in examples.dims.items()
        }
        for source in kernel.address_sources.all if kernel.address_sources and self._counts else ():
            if any(source.writes):
                problem = "is a table of pointers that every example of vmap would write through."
                raise NotImplementedError(kernel.describe(problem, source.leaf))
        for leaf in self._written:
            self._make_room(leaf)
        self._examples = {id(t): _Examples.of(t) for t in arguments.tensors_in(values)}

    def _check_gradients(self) -> None:
        # A Function's backward gets tensors that are tracked once. Twice means a second derivative.
        allowed = torch._C._current_autograd_node() is not None
        for leaf, tensor in self._tensors.items():
            trackers = filter(_functorch.is_gradtrackingtensor, layers(tensor))
            tracked = sum(layer.requires_grad for layer in trackers) * torch.is_grad_enabled()
            has_tangent = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
            if tracked > allowed or has_tangent:
                raise RuntimeError(
                    self._kernel.describe(
                        "is differentiated by torch.func, but a launch has no derivative. Launch"
                        " inside a torch.autograd.Function that has setup_context, or detach it.",
                        leaf,
                    )
                )

    def _make_room(self, leaf: Any) -> None:
        tensor = self._tensors[leaf]
        plain, dims = _Examples.of(tensor)
        missing = self._counts.keys() - dims.keys()
        if not missing:
            return
        # Every alias has to be replaced. We can find only one: the base of a view like `out.view`.
        whole = tensor._base if tensor is plain and tensor._base is not None else tensor
        last_outer = _last_outer_tensor.get(max(missing), math.inf)
        if not (
            storage.is_lazy(plain)
            and (storage.is_fresh(plain) or graphs.tensor_id(storage.base_of(plain)) > last_outer)
            and all(t.is_contiguous() and t.numel() == whole.numel() for t in (tensor, whole))
            and tensor.dtype == whole.dtype
            and tensor._use_count() == 1  # type: ignore[attr-defined]
            and _count_aliases(plain) == 1 + (whole is not tensor)
        ):
            raise RuntimeError(
                self._kernel.describe(
                    "is written for every example of vmap, but has room for one. Make it from a"
                    " mapped tensor, as with x.new_empty(...) or torch.zeros_like(x).",
                    leaf,
                )
            )
        room = with_room_for_examples(whole, [*self._tensors.values()])
        if whole is not tensor:
            torch._C._swap_tensor_impl(tensor, room.view(tensor.shape))
        torch._C._swap_tensor_impl(whole, room)

    def launches(self, target: Any, grid: device.Grid) -> Iterator[tuple[Any, Any, Any]]:
        """The plain launches to make, in order. Each is a kernel, a grid and arguments."""
        originals = {key: e for key, e in self._examples.items() if e.is_interleaved}
        self._examples |= {key: examples.separated() for key, examples in originals.items()}
        if originals:
            self._check_separation(originals)
            self._values = self._with_new_strides(originals)
        yield from self._launches(target, grid)
        for key in originals.keys() & {id(self._tensors[leaf]) for leaf in self._written}:
            originals[key].tensor.detach().copy_(self._examples[key].tensor)

    def _launches(self, target: Any, grid: device.Grid) -> Iterator[tuple[Any, Any, Any]]:
        levels, counts = list(self._counts), tuple(self._counts.values())
        moving = {
            leaf: examples
            for leaf, tensor in self._tensors.items()
            if (examples := self._examples[id(tensor)]).dims
        }
        axis = mapped.spare_axis(self._kernel, grid)
        if axis is None or not moving or any(leaf.is_descriptor for leaf in moving):
            for indices in itertools.product(*map(range, counts)):
                yield target, grid, self._arguments(dict(zip(levels, indices, strict=True)))
            return

        paths = tuple(leaf.path for leaf in moving)
        function = mapped.over_examples(self._kernel, axis, len(levels), paths)
        # All the examples, not the first: the kernel reaches the others through this pointer.
        values = arguments.map_tensors(lambda t: self._examples[id(t)].tensor, self._values)
        steps = tuple(examples.steps(levels) for examples in moving.values())
        total, most = math.prod(counts), device.MAX_BLOCKS[axis]
        for first in range(0, total, most):
            sizes = (*grid[:axis], min(most, total - first), *grid[axis + 1 :])
            yield function, sizes, (*values, first, counts, steps)

    def _arguments(self, indices: dict[int, int]) -> tuple[Any, ...]:
        return arguments.map_tensors(lambda t: self._examples[id(t)].one(indices), self._values)

    def _interleaving_error(self, problem: str) -> Exception:
        return NotImplementedError(
            self._kernel.describe(
                f"gets examples of vmap that are interleaved in memory, and {problem}. Make the"
                " mapped dimension the first, and the tensor contiguous(), before vmap."
            )
        )

    def _check_separation(self, originals: dict[int, _Examples]) -> None:
        blocks = {
            key: e.tensor.untyped_storage() for key, e in (self._examples | originals).items()
        }
        for written in (id(self._tensors[leaf]) for leaf in self._written):
            sharing = {key for key, block in blocks.items() if block is blocks[written]}
            if len(sharing) > 1 and not sharing.isdisjoint(originals):
                raise self._interleaving_error("writes memory that two arguments share")
        if any(leaf.is_descriptor and id(t) in originals for leaf, t in self._tensors.items()):
            raise self._interleaving_error("takes a descriptor of them")

    def _with_new_strides(self, originals: dict[int, _Examples]) -> tuple[Any, ...]:
        successors: dict[int, set[int]] = {}
        for key, new in self._examples.items():
            old = originals.get(key, new)
            for dim in old.own_dims:
                successors.setdefault(old.tensor.stride(dim), set()).add(new.tensor.stride(dim))

        in_bytes = {
            old.tensor.stride(dim) * old.tensor.itemsize
            for old in originals.values()
            for dim in old.own_dims
        }

        def replace(name: str, kind: Any, value: Any) -> Any:
            if type(value) is not int or successors.get(value) == {value}:
                return value
            is_stride = "stride" in name.lower()
            if value not in successors:
                if (value in in_bytes and kind != "constexpr") or (is_stride and value > 1):
                    raise self._interleaving_error(f"'{name}' may be worked out from their strides")
                return value
            if is_stride and len(successors[value]) == 1:
                return next(iter(successors[value]))
            if kind == "constexpr" and not is_stride and value != 1:
                return value
            raise self._interleaving_error(f"'{name}' may or may not be one of their strides")

        signature = self._kernel.compiled.src.signature.items()
        return tuple(
            arguments.map_leaves(functools.partial(replace, str(name), kind), value)
            for (name, kind), value in zip(signature, self._values, strict=True)
        )
