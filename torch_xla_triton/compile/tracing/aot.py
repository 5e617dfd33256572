"""Takes AOTAutograd's stages one by one, to skip those that are cached. See Note [Tracing]."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo import compiled_autograd, convert_frame
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import aot_autograd as stages
from torch._functorch._aot_autograd import graph_compile, schemas

from torch_xla_triton import collecting
from torch_xla_triton.compile.tracing import keys, repeats, stored
from torch_xla_triton.launch import symbolic
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.runtime import cache
from torch_xla_triton.xla import counters

_log = logging.getLogger("torch_xla_triton")


class _Traced(NamedTuple):
    """What the cache keeps."""

    # The forward and the backward graph, or the one graph of a call that needs no gradient.
    graphs: tuple[fx.GraphModule, ...]
    metadata: Any
    wrappers: list[Any]


def compile_graph(
    module: fx.GraphModule,
    examples: list[Any],
    *,
    fw_compiler: Function,
    bw_compiler: Function,
    partition_fn: Function,
    decompositions: dict[Any, Function],
) -> Function:
    """What `aot_autograd` gives. Its cache is Inductor's, and takes no other compiler's graphs.

    The cache's key leaves out the last two arguments, so they must always be the same.
    """
    options: dict[str, Any] = {
        "fw_compiler": fw_compiler,
        "bw_compiler": bw_compiler,
        "inference_compiler": fw_compiler,
        "partition_fn": partition_fn,
        "decompositions": decompositions,
        "keep_inference_input_mutations": True,
    }
    # Compiled autograd passes lists. DDP compiles each part of a graph on the example values of the
    # part before, so those must be distinct, and copied or cached nodes share theirs.
    is_part = getattr(torch._guards.TracingContext.try_get(), "fakify_first_call", False)
    if is_part or any(isinstance(example, list | tuple | dict) for example in examples):
        return aot_autograd(**options)(module, examples)

    disable: Any = torch.compiler.disable
    options["bw_compiler"] = lambda *args: disable(disable(bw_compiler)(*args))
    with compiled_autograd._disable():
        job = _Job(module, examples, options)
        compiled = job.load() or job.trace()
    torch._dynamo.utils.counters["aot_autograd"].update(total=1, ok=1)
    own = job.own_tensors
    return disable(lambda *args: compiled([*own, *args]))


@patch(convert_frame, "_compile", outermost=True)
def collect_less(compile_frame: Function) -> Function:
    """Tracing makes many objects that stay, so the collector would search the whole heap often."""

    def wrapper(*args: Any, skip: int = 0, **kwargs: Any) -> Any:
        with collecting.rarely() if symbolic.allowed.get() else contextlib.nullcontext():
            return compile_frame(*args, skip=skip + 1, **kwargs)

    return wrapper


class _Job:
    def __init__(self, module: fx.GraphModule, examples: list[Any], options: Any) -> None:
        self._module = module
        unused: Any = {"boxed_forward_device_index": None, "ignore_shape_env": False}
        prepared = stages.prepare_aot_module_simplified(
            module, examples, None, **options, **unused, flatten=False
        )
        self._function, self.own_tensors, _, _, self._inputs, self._roles = prepared[:6]
        self._config, self._mode, self._shapes = prepared[6:9]
        # With logs on, AOTAutograd prints each graph to a string, even if nothing will show it.
        self._config.enable_log = _logs_graphs()
        self._entry: Path | None = None
        if self._shapes is not None and not self._config.enable_log:
            weights = self._config.static_input_indices
            self._entry = keys.entry_for(module, self._inputs, weights, self._shapes)
            self._symbols, self._guards = set(self._shapes.var_to_val), len(self._shapes.guards)

    def load(self) -> Function | None:
        if not (self._entry and (contents := cache.read(self._entry))):
            return None
        try:
            guards, rest = stored.loads(contents, self._mode)
            if not all(guard.xreplace(self._shapes.var_to_val) for guard in guards):
                return None
            for guard in guards:
                self._shapes.evaluate_expr(guard)
            traced: _Traced = stored.loads(rest, self._mode)
        except Exception:
            _log.debug("A cached trace does not load.", exc_info=True)
            return None
        counters.add("TritonTraceCacheHit")
        graph, inputs = traced.graphs[0], list(self._inputs)
        if is_joint := len(traced.graphs) == 2:
            self._config.partition_fn = lambda *_, **__: traced.graphs
            graph, inputs = fx.symbolic_trace(lambda: None), (inputs, [])  # type: ignore[assignment]
        with contextlib.ExitStack() as stack, self._mode:
            state = schemas.AOTState(
                is_joint, list(self._inputs), self._roles, traced.metadata, self._config, stack
            )
            return _finish(state, schemas.AOTGraphCapture(traced.wrappers, graph, inputs, [], None))

    def trace(self) -> Function:
        blocks = repeats.gather(self._module)
        with contextlib.ExitStack() as stack:
            try:
                state, capture = self._capture(stack)
            except Exception:
                if not blocks:
                    raise
                # If the fault is the program's, the plain trace reports it in the usual way.
                _log.debug("A repeated module's trace cannot be copied.", exc_info=True)
                counters.add("TritonCopiedTraceFailures")
                stack.close()
                for block in blocks:
                    block.is_copied = False
                state, capture = self._capture(stack)
            for block in blocks:
                block.forget()

            partition = self._config.partition_fn

            def partition_and_save(*args: Any, **kwargs: Any) -> Any:
                graphs = partition(*args, **kwargs)
                self._save(graphs, state, capture)
                return graphs

            self._config.partition_fn = partition_and_save
            try:
                if not state.needs_autograd:
                    self._save((capture.graph_module,), state, capture)
                return _finish(state, capture)
            finally:
                # The compiled function keeps its config, and must not keep the joint graph.
                self._config.partition_fn = partition

    def _capture(self, stack: contextlib.ExitStack) -> tuple[Any, Any]:
        inputs: Any = list(self._inputs)
        state = stages.create_aot_state(
            stack, self._function, inputs, self._roles, self._config, self._mode, self._shapes
        )
        return state, graph_compile.aot_stage1_graph_capture(state, self._function)

    def _save(self, graphs: tuple[fx.GraphModule, ...], state: Any, capture: Any) -> None:
        if not self._entry or capture.maybe_subclass_meta or state.fw_metadata.tokens:
            return
        # The trace holds only for sizes that pass the tests that it made.
        guards = [guard.expr for guard in self._shapes.guards[self._guards :]]
        if set(self._shapes.var_to_range) - self._symbols:
            return
        try:
            traced = _Traced(graphs, state.fw_metadata, capture.wrappers)
            contents = stored.dumps((guards, stored.dumps(traced, self._symbols)), self._symbols)
        except Exception:
            _log.debug("A trace cannot be cached.", exc_info=True)
            return
        counters.add("TritonTraceCacheMiss")
        cache.write(self._entry, contents)


def _logs_graphs() -> bool:
    logs = graph_compile.aot_graphs_log, graph_compile.aot_joint_log
    return "TORCH_TRACE" in os.environ or any(log.isEnabledFor(logging.INFO) for log in logs)


def _finish(state: Any, capture: Any) -> Function:
    """Partitions, compiles and wraps."""
    # XLA decides which buffers to reuse. Naming any here would only forbid `retain_graph`.
    state.fw_metadata.bw_donated_idxs = []
    if capture.maybe_subclass_meta:
        capture.maybe_subclass_meta.fw_metadata.bw_donated_idxs = []
    with torch._functorch.config.patch(donated_buffer=False):
        return graph_compile.aot_stage2_compile(state, capture)[0]
