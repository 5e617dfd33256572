"""Our patches of PyTorch change nothing for tensors that are not XLA's."""

import contextlib
import copy
import pickle

import pytest
import torch
from support import fill
from torch.overrides import TorchFunctionMode

FUNCTIONS = {
    "empty_like": lambda x: torch.empty_like(x),
    "flatten": lambda x: torch.flatten(x),
    "ravel": lambda x: torch.ravel(x),
    "reshape": lambda x: torch.reshape(x, (-1,)),
}
METHODS = {
    "contiguous": lambda x: x.contiguous(),
    "flatten": lambda x: x.flatten(),
    "is_contiguous": lambda x: x.is_contiguous(),
    "new_empty": lambda x: x.new_empty(2),
    "ravel": lambda x: x.ravel(),
    "reshape": lambda x: x.reshape(-1),
    "reshape_as": lambda x: x.reshape_as(x),
}
PATCHED = [(getattr(torch, name), call) for name, call in FUNCTIONS.items()]
PATCHED += [(getattr(torch.Tensor, name), call) for name, call in METHODS.items()]


def uses_them_all(x):
    ones = torch.empty_like(x).fill_(1) * x.new_empty(x.shape).fill_(1)
    flat = torch.flatten(x.t().contiguous()) + torch.ravel(ones) + x.t().reshape(-1)
    return torch.reshape(flat, (3, 2)).flatten().ravel().reshape_as(x)


def expected_of(x):
    return torch.from_numpy((2 * x.numpy().T.ravel() + 1).reshape(2, 3))


TRACERS = {
    "eager": lambda f, x: f,
    "compile": lambda f, x: torch.compile(f, backend="aot_eager", fullgraph=True),
    "script": lambda f, x: torch.jit.script(f),
    "jit_trace": lambda f, x: torch.jit.trace(f, x),
    "symbolic_trace": lambda f, x: torch.fx.symbolic_trace(f),
    "pickled_fx": lambda f, x: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(f))),
    "scripted_fx": lambda f, x: torch.jit.script(torch.fx.symbolic_trace(f)),
    "functionalize": lambda f, x: torch.func.functionalize(f),
}


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_tracers(trace):
    example, x = torch.randn(2, 2, 3)
    torch.testing.assert_close(trace(uses_them_all, example)(x), expected_of(x))


def test_fx_targets_are_the_public_functions():
    for name, call in FUNCTIONS.items():
        (node,) = (n for n in torch.fx.symbolic_trace(call).graph.nodes if n.op == "call_function")
        assert node.target is getattr(torch, name)


def test_dynamo_records_the_same_nodes():
    graphs = []

    def step(x):
        return torch.reshape(x, (-1,)).contiguous(), torch.empty(2), torch.Tensor.flatten(x)

    torch.compile(step, backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True)(
        torch.ones(2)
    )
    targets = [node.target for node in graphs[0].graph.nodes if node.op.startswith("call")]
    assert targets == [torch.reshape, "contiguous", torch.empty, "flatten"]


def test_compiling_a_module_that_holds_a_patched_function():
    class Holder(torch.nn.Module):
        def forward(self, x):
            return self.f(x)

    module, x = Holder(), torch.randn(2, 3)
    module.f = torch.flatten
    assert torch.equal(torch.compile(module, backend="eager", fullgraph=True)(x), x.view(-1))


def test_default_device():
    def make():
        return torch.empty(2)

    with torch.device("meta"):
        assert make().is_meta
        assert torch.compile(make, backend="eager", fullgraph=True)().is_meta
    with torch.device("xla"):
        assert make().is_xla
    assert make().is_cpu


@pytest.mark.parametrize(("function", "call"), PATCHED)
def test_subclasses_and_modes_see_the_public_function(function, call):
    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, x = [], torch.randn(2, 3)
    call(x.as_subclass(Subclass))
    with Mode():
        call(x)
    assert len(seen) == 2
    assert all(func is function for func in seen)


@pytest.mark.parametrize("how", ["subclass", "mode"])
def test_compiled_subclasses_and_modes(how):
    def add_one_to_reshapes(func, result):
        return result + 1 if func in (torch.reshape, torch.Tensor.reshape) else result

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return add_one_to_reshapes(func, super().__torch_function__(func, types, args, kwargs))

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return add_one_to_reshapes(func, func(*args, **kwargs or {}))

    step = torch.compile(
        lambda x: torch.reshape(x.reshape(-1), (2, 3)), backend="aot_eager", fullgraph=True
    )
    x = torch.randn(2, 3)
    with Mode() if how == "mode" else contextlib.nullcontext():
        result = step(x.as_subclass(Subclass) if how == "subclass" else x)
    torch.testing.assert_close(result.as_subclass(torch.Tensor), x + 2)


def test_tables_made_before_init_still_match():
    for name in ("empty", *FUNCTIONS):
        original = getattr(torch._C._VariableFunctions, name)
        assert getattr(torch, name) in {original}
    for name in METHODS:
        assert getattr(torch.Tensor, name) in {getattr(torch._C.TensorBase, name)}


@pytest.mark.parametrize("function", [torch.empty, *(function for function, _ in PATCHED)])
def test_pickling_and_copying(function):
    assert pickle.loads(pickle.dumps(function)) == function
    assert copy.deepcopy(function) == function


def test_torch_does_not_think_that_triton_has_a_device():
    from torch.utils._triton import has_triton

    assert has_triton() == torch.cuda.is_available()


def test_launch_on_cpu_tensors_is_not_captured():
    step = torch.compile(lambda x: fill[(1,)](x, 1.0, 4, 4), backend="eager")
    with pytest.raises(ValueError, match="cpu"):
        step(torch.randn(4))


@torch.library.custom_op("integration::cpu_add_", mutates_args={"x"})
def cpu_add_(x: torch.Tensor, y: torch.Tensor) -> None:
    x.numpy()[...] += y.numpy()


def add_to_a_slice(x, y):
    torch.ops.integration.cpu_add_(x[1:], y)
    return x * 2


@pytest.mark.parametrize("tracer", ["eager", "compile", "script"])
def test_custom_operator(tracer):
    x, y = torch.randn(4), torch.randn(3)
    expected = torch.cat([x[:1], x[1:] + y])
    torch.testing.assert_close(TRACERS[tracer](add_to_a_slice, x)(x, y), 2 * expected)
    torch.testing.assert_close(x, expected)


def test_an_optimizers_hooks_do_not_break_a_graph_on_the_cpu(fresh_compiler):
    class Descent(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.sub_(weight.grad)

    start, gradient = torch.randn(2, 5)
    weight = start.clone()
    weight.grad = gradient
    optimizer = Descent([weight], {})
    torch.compile(optimizer.step, backend="eager", fullgraph=True)()
    torch.testing.assert_close(weight, start - gradient)
