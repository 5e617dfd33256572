"""Makes Triton's autotuner, and its subclasses, try configs apart from the user's graph."""

import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import Autotuner

from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.launch import driver, symbolic, trials
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.runtime import backend, cache
from torch_xla_triton.tensors import addresses, geometry, storage
from torch_xla_triton.xla import counters, random_state, xlac


class _NothingToStore(Exception):
    pass


class _Tuning(dict[str, Any]):
    """The state of one search for the best config.

    Triton keeps a launch's arguments in `Autotuner.nargs` while it searches, and then drops them.
    This takes that dictionary's place, so that the copies it holds are freed at the same time.
    """

    def __init__(
        self, named_args: dict[str, Any], tensors: Sequence[torch.Tensor], name: str
    ) -> None:
        super().__init__(named_args)
        self.has_valid_config = False
        self._originals = {}
        # Times differ from run to run, and another config may add in another order.
        may_time = backend.current().on_gpu and not torch.are_deterministic_algorithms_enabled()
        self.timed = may_time and all(map(storage.is_on_xla, tensors))
        if self.timed:
            self._originals = {_source_key(t): _source(t).detach().clone() for t in tensors}
            self.timed = xlac.can_compute(list(self._originals.values()))
        if self.timed:
            counters.add("TritonAutotunings")
            xlac.compute(list(self._originals.values()))
        elif may_time:
            warnings.warn(
                f"Triton kernel '{name}' takes its first valid config, because its inputs cannot be"
                " computed here. To tune it, launch it once beforehand with the same key, outside"
                " replay, full_graph=True and SPMD; cache_results=True keeps the result for later"
                " processes.",
                stacklevel=1,
            )

    def private_copier(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """Copies tensors for one trial. Those that shared memory still do."""
        copies = {key: original.clone() for key, original in self._originals.items()}

        def private(tensor: torch.Tensor) -> torch.Tensor:
            if not self.timed:
                return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            copy = copies[_source_key(tensor)]
            return geometry.same_view(copy, tensor) if storage.is_lazy(tensor) else copy

        return private


def _source(tensor: torch.Tensor) -> torch.Tensor:
    if storage.is_traced(tensor):
        return _made_up(tensor)
    return storage.memory_of(tensor) if storage.is_lazy(tensor) else tensor


def _made_up(traced: torch.Tensor) -> torch.Tensor:
    """A compiler's stand-in has no values. As in Inductor, floats are random and the rest zeros."""
    shape = tuple(traced.shape)
    if not traced.is_contiguous() and traced.numel():
        shape = (geometry.span(traced),)  # The launch has the stand-in's strides.
    shape = tuple(int(symbolic.current(size)) for size in shape)
    if not traced.is_floating_point():
        return torch.zeros(shape, dtype=traced.dtype, device=traced.device)
    with random_state.drawing_from(random_state.Stream(traced.device, 0)):
        return torch.randn(shape, device=traced.device).to(traced.dtype)


def _source_key(tensor: torch.Tensor) -> int:
    return addresses.start_of_memory(tensor) if storage.is_lazy(tensor) else id(tensor)


@patch(Autotuner, "_bench")
def try_on_private_copies(bench: Function) -> Function:
    """Timing a config would add its launches to the user's graph, and time only their tracing."""

    @functools.wraps(bench)
    def wrapper(self: Any, /, *args: Any, config: Any, **meta: Any) -> list[float]:
        if not driver.is_ours(args, meta):
            return bench(self, *args, config=config, **meta)
        # The trials are real, even while a compiler traces.
        with _disable_current_modes() if backend.current().on_gpu else contextlib.nullcontext():
            return try_config(self, args, config, meta)

    def try_config(self: Any, args: Any, config: Any, meta: dict[str, Any]) -> list[float]:
        function = jit.innermost(self)
        if not isinstance(self.nargs, _Tuning):
            tensors = driver.tensors_of(args, meta)
            self.nargs = _Tuning(self.nargs, tensors, function.__name__)
        tuning = self.nargs
        if tuning.has_valid_config and not tuning.timed:
            return [math.inf] * 3

        def measure(kernel_call: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
            outer = trials.this_thread.trial
            trial = trials.this_thread.trial = trials.Trial(function, tuning.timed)
            try:
                kernel_call()
            finally:
                trials.this_thread.trial = outer
            tuning.has_valid_config = True
            return [trial.milliseconds] * len(quantiles)

        private = functools.partial(arguments.map_tensors, tuning.private_copier())
        args = private(args)
        meta = {name: value if name == "grid" else private(value) for name, value in meta.items()}
        tuner = copy.copy(self)
        tuner.nargs = dict(zip(self.arg_names, args, strict=False))
        tuner.do_bench = measure
        return bench(tuner, *args, config=config, **meta)

    return wrapper


@patch(Autotuner, "check_disk_cache")
def store_only_real_times(check_disk_cache: Function) -> Function:
    """The autotuner would store a config on disk even if it was chosen without being timed."""

    @functools.wraps(check_disk_cache)
    def wrapper(self: Any, key: Any, configs: Any, benchmark: Callable[[], None]) -> bool:
        def benchmark_or_leave() -> None:
            benchmark()
            if isinstance(self.nargs, _Tuning) and not (
                self.nargs.timed and _is_storable(key, configs)
            ):
                raise _NothingToStore

        try:
            return check_disk_cache(self, key, configs, benchmark_or_leave)
        except _NothingToStore:
            return False

    return wrapper


def _is_storable(key: Sequence[Any], configs: Sequence[Any]) -> bool:
    values = (*key, *(value for config in configs for value in config.kwargs.values()))
    return all(isinstance(value, int | float | str | None) for value in values)


@patch(Autotuner, "prune_configs")
def store_with_compiled_graphs(prune_configs: Function) -> Function:
    """A cached graph is of no use if another config wins in the next process."""

    @functools.wraps(prune_configs)
    def wrapper(self: Any, kwargs: dict[str, Any]) -> Any:
        if cache.folder() and driver.is_ours(self.nargs.values(), kwargs):
            self.cache_results = True
        return prune_configs(self, kwargs)

    return wrapper
