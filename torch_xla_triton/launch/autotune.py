"""Makes Triton's autotuner, and its subclasses, try configs apart from the user's graph."""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.launch import driver, trials
from torch_xla_triton.runtime import backend, cache
from torch_xla_triton.tensors import geometry, storage
from torch_xla_triton.xla import counters, xlac

Function = Callable[..., Any]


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
        self.timed = backend.current().on_gpu and all(map(storage.is_lazy, tensors))
        if self.timed:
            self._originals = {_source_key(t): _source(t).detach().clone() for t in tensors}
            self.timed = xlac.can_compute(list(self._originals.values()))
        if self.timed:
            counters.add("TritonAutotunings")
            xlac.compute(list(self._originals.values()))
        elif backend.current().on_gpu:
            warnings.warn(
                f"Triton kernel '{name}' takes its first valid config, because its inputs cannot be"
                " computed here. To tune it, launch it once beforehand with the same key, outside"
                " compiled functions, scan and SPMD; cache_results=True keeps the result for later"
                " processes.",
                stacklevel=1,
            )

    def private_copier(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """Copies tensors for one trial. Those that shared memory still do."""
        copies = {key: original.clone() for key, original in self._originals.items()}

        def private(tensor: torch.Tensor) -> torch.Tensor:
            if not self.timed:
                return torch.empty_like(tensor)
            if _is_part_of_base(tensor):
                return storage.apply_steps(copies[_source_key(tensor)], storage.view_steps(tensor))
            return copies[_source_key(tensor)]

        return private


def _is_part_of_base(tensor: torch.Tensor) -> bool:
    return not storage.is_base(tensor) and geometry.has_known_steps(tensor)


def _source(tensor: torch.Tensor) -> torch.Tensor:
    return storage.base_of(tensor) if _is_part_of_base(tensor) else tensor


def _source_key(tensor: torch.Tensor) -> int:
    return id(tensor.untyped_storage() if geometry.has_known_steps(tensor) else tensor)


def try_on_private_copies(bench: Function) -> Function:
    """Wraps `Autotuner._bench`, which gives the times of one config."""

    @functools.wraps(bench)
    def wrapper(self: Any, /, *args: Any, config: Any, **meta: Any) -> list[float]:
        if not driver.is_ours(args, meta):
            return bench(self, *args, config=config, **meta)
        function = jit.innermost(self)
        if not isinstance(self.nargs, _Tuning):
            tensors = list(arguments.tensors_in((*args, *meta.values())))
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


def store_only_real_times(check_disk_cache: Function) -> Function:
    """Wraps `Autotuner.check_disk_cache`, which stores whatever its benchmark leaves."""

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


def store_with_compiled_graphs(prune_configs: Function) -> Function:
    """Wraps the first step of a search. A cached graph is of no use if another config wins."""

    @functools.wraps(prune_configs)
    def wrapper(self: Any, kwargs: dict[str, Any]) -> Any:
        if cache.folder() and driver.is_ours(self.nargs.values(), kwargs):
            self.cache_results = True
        return prune_configs(self, kwargs)

    return wrapper
