"""A launch, from `kernel[grid](...)` to a node in the lazy graph."""

from collections.abc import Callable
from typing import Any

from triton.compiler import CompiledKernel

from torch_xla_triton import _tensors
from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.kernel.compiled import Kernel
from torch_xla_triton.launch import (
    driver,
    effects,
    pointers,
    shortcut,
    sites,
    symbolic,
    tables,
    trials,
)
from torch_xla_triton.launch.buffers import Buffers
from torch_xla_triton.launch.plan import Outline
from torch_xla_triton.launch.request import Launch, plain_values
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import counters
from torch_xla_triton.xla.locking import exclusive


class Launcher:
    # `JITFunction.run` as it was before our patch, which sets this.
    tritons_run: Callable[..., Any]
    # Takes a launch on a compiler's stand-in tensors, and its symbolic scalars by their paths.
    # compile/kernels/launches.py sets it.
    trace: Callable[[Launch, dict[symbolic.Path, symbolic.Symbolic]], None]

    def launch(
        self,
        target: Any,
        grid: Any,
        fingerprint: shortcut.Fingerprint | None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Launches a jit function or a `CompiledKernel`, and returns the compiled kernel."""
        if not driver.is_ours(args, kwargs):
            return self.tritons_run(target, *args, grid=grid, warmup=False, **kwargs)
        _tensors.note_unrepeatable()  # Its site and its autotuner keep state.
        if fingerprint and not jit.has_source_hash(target):
            fingerprint = None

        # See Note [Sized launches].
        trial, shown_args, shown_kwargs = trials.this_thread.trial, args, kwargs
        numbers: dict[symbolic.Path, symbolic.Symbolic] = {}
        keeps_sizes = symbolic.are_kept() and trial is None
        if keeps_sizes and not isinstance(target, CompiledKernel):
            shown_args, shown_kwargs, numbers = symbolic.with_stand_ins(target, args, kwargs)

        # Triton specializes and compiles, exactly as for CUDA tensors.
        compiled, bound = self.compile(target, grid, shown_args, shown_kwargs, load=True)
        if compiled is None:
            return None  # One of Triton's hooks has cancelled the launch.
        kernel = Kernel.of(compiled)
        if callable(grid):
            grid = grid(symbolic.restored(target, args, kwargs, bound, numbers))
        launch = Launch.of(kernel, grid, list(bound.values()), keeps_sizes)

        if 0 in launch.grid:
            return compiled
        if trial is not None and trial.function is kernel.function:
            trial.run(launch)
            return compiled
        if kernel.address_sources:  # See Note [Tables of pointers].
            if tables.add_to_graph(launch):
                return compiled
            fingerprint = None  # The next launch's arguments may hold addresses.
        if launch.is_traced:
            self.trace(launch, numbers)
            return compiled
        self._add_to_graph(launch, target, fingerprint, len(grid))
        return compiled

    @exclusive  # No other thread may write a tensor between its read and its new value.
    def _add_to_graph(self, launch: Launch, target: Any, fingerprint: Any, grid_rank: int) -> None:
        kernel = launch.kernel
        # Each pointer becomes a buffer and an offset. See Note [Views].
        buffers = Buffers(launch)
        if not buffers.has_written and not kernel.access.has_effects:
            return

        # The custom call is built once for each site. See Note [Launch sites].
        site = sites.site_of(launch, outline := Outline.of(launch, buffers))
        is_new = not site.plans
        plan = site.plan_for(launch, outline)
        if is_new and plan.runtime_offsets:
            shortcut.forget(target)  # Or the first offsets would keep graphs of their own.
        counters.add("TritonLaunches")
        results = plan.call(plan.operands(launch, buffers))

        # The written tensors, and so all their views, take the call's results as their values.
        buffers.write_back(plan.outputs, results)
        if kernel.access.has_effects:
            effects.keep_until_computed(results[0])
        elif fingerprint:
            shortcut.remember(target, fingerprint, grid_rank, launch, buffers, site, plan)

    def compile(
        self, target: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], load: bool
    ) -> tuple[Any, dict[str, Any]]:
        """Triton's compiled kernel, and the value of each of its parameters."""
        args = pointers.resolved(args)
        if isinstance(target, CompiledKernel):
            names = list(map(str, target.src.signature))
            values = plain_values(Kernel.of(target).name, names, args)
            return target, {str(position): value for position, value in enumerate(values)}

        args = plain_values(target.__name__, target.arg_names, args)
        values = plain_values(target.__name__, list(kwargs), pointers.resolved(kwargs.values()))
        kwargs = dict(zip(kwargs, values, strict=True))
        shown_args, shown_kwargs = args, kwargs
        if any(map(storage.is_traced, arguments.tensors_in((*args, *values)))):
            shown_args = arguments.without_address(args)
            shown_kwargs = dict(zip(kwargs, arguments.without_address(values), strict=True))
        with jit.naming_errors(target, shown_args, shown_kwargs), driver.answering_for_xla():
            compiled = self.tritons_run(target, *shown_args, grid=grid, warmup=True, **shown_kwargs)
            if load and compiled is not None:
                compiled = jit.finish_loading(compiled)
        return compiled, arguments.bind(target, args, kwargs)
