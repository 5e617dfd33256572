"""`replay` follows whatever Python state its step reads."""

import array
import collections
import contextvars
import dataclasses
import gc
import importlib
import itertools
import os
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from support import assert_close, assert_equal, counter, xla
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_xla_triton import replay
from torch_xla_triton.steps import sources

pytestmark = pytest.mark.usefixtures("clean_graph")


# Each gives a function that reads a number, and one that changes it from 2 to 3.
def attribute_of(owner, name="beta"):
    setattr(owner, name, 2)
    return lambda: getattr(owner, name), lambda: setattr(owner, name, 3)


def module_attribute():
    config = types.ModuleType("config")
    config.beta = 2
    return lambda: config.beta, lambda: setattr(config, "beta", 3)


def inherited_class_attribute():
    class Base:
        beta = 2

    class Config(Base):
        @property
        def value(self):
            return self.beta

    config = Config()
    return lambda: config.value, lambda: setattr(Base, "beta", 3)


def slot():
    return attribute_of(dataclasses.make_dataclass("Config", ["beta"], slots=True)(2))


def replaced_method():
    class Config:
        @staticmethod
        def beta():
            return 2

    return lambda: Config.beta(), lambda: setattr(Config, "beta", lambda: 3)


def item_of(container, key=0):
    container[key] = 2
    return lambda: int(container[key]), lambda: container.__setitem__(key, 3)


def key_of_a_dictionary():
    options = {"ab": None}
    return lambda: len(min(options)), lambda: options.update(abc=options.pop("ab"))


def type_of_a_number():
    box = [1]
    return lambda: 2 if type(box[0]) is int else 3, lambda: box.__setitem__(0, 1.0)


def complex_number():
    box = [2j]
    return lambda: int(abs(box[0])), lambda: box.__setitem__(0, 3j)


def tensor_behind_numpy():
    values = np.full(1, 2)
    tensor = torch.from_numpy(values)
    return lambda: tensor.item(), lambda: values.fill(3)


def attribute_of_a_tensor():
    tensor = xla([1.0])
    tensor.factor = 2
    return lambda: tensor.factor, lambda: setattr(tensor, "factor", 3)


def environment():
    os.environ["REPLAY_TEST"] = "2"
    return lambda: int(os.getenv("REPLAY_TEST")), lambda: os.environ.update(REPLAY_TEST="3")


def context_variable():
    variable = contextvars.ContextVar("beta")
    variable.set(2)
    return lambda: variable.get(), lambda: variable.set(3)


def weakly_held():
    owner = type("Config", (), {})()
    owner.beta, proxy = 2, weakref.proxy(owner)
    return lambda: proxy.beta, lambda: setattr(owner, "beta", 3)


def local_import():
    config = sys.modules["replay_test_config"] = types.ModuleType("replay_test_config")
    config.beta = 2

    def read():
        from replay_test_config import beta

        return beta

    return read, lambda: setattr(config, "beta", 3)


def epoch_of_a_scheduler():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return lambda: 2 + scheduler.last_epoch, lambda: (optimizer.step(), scheduler.step())


def behind_the_dispatcher():
    box, library = [2], torch.library.Library("replay_test", "FRAGMENT")
    library.define("beta() -> int")
    library.impl("beta", lambda: box[0], "CompositeExplicitAutograd")
    return lambda: torch.ops.replay_test.beta(), lambda: (box.__setitem__(0, 3), library)


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    "make",
    [
        *(module_attribute, inherited_class_attribute, slot, environment, behind_the_dispatcher),
        *map(sweep, (replaced_method, key_of_a_dictionary, local_import, epoch_of_a_scheduler)),
        sweep(lambda: item_of([0] * 5000)),
        *map(sweep, (type_of_a_number, complex_number, tensor_behind_numpy, attribute_of_a_tensor)),
        *map(sweep, (context_variable, weakly_held)),
        sweep(lambda: attribute_of(types.ModuleType("config"), "beta" + str(1))),
        sweep(lambda: attribute_of(threading.local())),
        sweep(lambda: attribute_of(lambda: None)),
        sweep(lambda: attribute_of(type("Options", (dict,), {})())),
        sweep(lambda: item_of(np.zeros(10_000))),
        sweep(lambda: item_of(array.array("i", [0]))),
        sweep(lambda: item_of(collections.ChainMap())),
    ],
)
def test_it_follows(make):
    read, change = make()
    step, x = replay(lambda x: x * read()), torch.randn(3)
    for factor in 2, 3:
        before = counter("TritonReplays")
        for _ in range(3):
            assert_equal(step(x.to("xla")), x * factor)
        assert counter("TritonReplays") > before
        factor == 2 and change()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("wrap", [lambda function: function, torch.compile])
def test_a_global_of_an_installed_package(wrap, tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "scaling_library.py").write_text(
        "_factor, unused = 2, 0\ndef _get(): return _factor\ndef scale(x): return x * _get()\n"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "scaling_library", raising=False)
    library = importlib.import_module("scaling_library")
    step, before = replay(wrap(library.scale)), counter("TritonReplays")
    for library._factor in 2, 2, 2, 3, 2:
        library.unused += 1
        assert step(xla([5.0])).item() == 5 * library._factor
    assert counter("TritonReplays") == before + 2


def test_a_package_that_is_installed_in_any_folder_is_a_library(tmp_path, monkeypatch):
    """All the user's code that a step can reach is read, which for a library takes minutes."""
    (tmp_path / "some-1.0.dist-info").mkdir()
    (tmp_path / "some-1.0.dist-info/RECORD").write_text("some/layers.py,sha256=0,0\n")
    monkeypatch.syspath_prepend(tmp_path)
    codes = [compile("", tmp_path / name, "exec") for name in ("some/layers.py", "train.py")]
    assert [sources.origin_of_code(code).name for code in codes] == ["LIBRARY", "USER"]


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_module_is_compiled_once():
    graphs, linear, x = set(), torch.nn.Linear(3, 3).requires_grad_(False), torch.randn(3)
    expected = linear(x).masked_fill(x > 0, torch.nan)
    model = torch.compile(linear.to("xla"), backend=lambda graph, _: graphs.add(graph) or graph)
    step, before = (
        replay(lambda x: model(x).masked_fill(x > 0, torch.nan)),
        counter("TritonReplays"),
    )
    for _ in range(4):
        assert_close(step(x.to("xla")), expected, equal_nan=True)
    assert len(graphs) == 1
    assert counter("TritonReplays") > before


def test_an_argument_that_cannot_be_hashed():
    config = dataclasses.make_dataclass("Config", ["beta"])(2)
    step = replay(lambda x, config: x * config.beta)
    for config.beta in 2, 2, 2, 3:
        assert step(xla([5.0]), config).item() == 5 * config.beta


def test_pytorchs_modes():
    def describe():
        flags = (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cuda.flash_sdp_enabled(),
        )
        return 2 * flags[0] + flags[1]

    step, x = replay(lambda x: x + describe()), xla([5.0])
    assert [step(x).item() for _ in range(3)] == [6] * 3
    with sdpa_kernel(SDPBackend.MATH):
        assert step(x).item() == 5
    torch.use_deterministic_algorithms(True)
    try:
        assert step(x).item() == 8
    finally:
        torch.use_deterministic_algorithms(False)


def cycling():
    factors = itertools.cycle([2, 2, 2, 3])
    return lambda: next(factors)


def drawing():
    generator = np.random.default_rng(0)
    return lambda: 2 + (generator.random() < 0.3)


def looking_at_its_log():
    log = []
    return lambda: log.append(0) or 2 + (len(log) > 4)


def large_table():
    table = [2] * 200_000
    return lambda: table[0]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        sweep(cycling, "changes .*factors"),
        sweep(drawing, "changes .*generator"),
        (looking_at_its_log, "changes .*log"),
        sweep(large_table, "reads table, which is too large"),
        (lambda: lambda: 2 + (time.time() < 0), "reads the clock"),
        sweep(lambda: lambda: 2 + os.path.exists(__file__), "reads a file"),
    ],
)
def test_it_refuses(make, cause, monkeypatch):
    monkeypatch.setattr("torch_xla_triton.steps.replay._PATIENCE", 3)
    read, expected = make(), make()
    step = replay(lambda x: x * read())
    with pytest.warns(UserWarning, match=f"traced in every call, because it {cause}"):
        for _ in range(6):
            assert step(xla([5.0])).item() == 5 * expected()


def test_the_collector_stays_as_it_was():
    weight = xla([2.0])
    gc.freeze()
    gc.disable()
    try:
        young, step = [[]], replay(lambda x: x * weight)
        for value in range(3, 7):
            weight += 1
            assert step(xla([5.0])).item() == 5 * value
        listed = set(map(id, gc.get_objects()))
        assert (gc.isenabled(), id(weight) in listed, id(young) in listed) == (False, False, True)
    finally:
        gc.enable()
