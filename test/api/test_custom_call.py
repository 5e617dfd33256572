"""Users' own handlers, through the example's library and through Python callbacks."""

import ctypes
import runpy
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_xla
from support import assert_close, assert_equal, pending_hlo, xla

from torch_xla_triton import custom_call, register_custom_call_target

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_call" / "scale.py"
DOUBLE = {"factor": np.float32(2)}


@pytest.fixture(scope="module")
def example():
    """Runs the example, which checks its results and leaves its two targets registered."""
    return runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_handlers(example):
    """One test, so that one process builds the library."""
    x = torch.randn(3, 4, 5)
    on_device = xla(x)

    results = [
        custom_call("scale", [on_device], x, attributes={"factor": np.float32(f)})
        for f in (2, -np.inf)
    ]
    assert_equal(results[0], 2 * x)
    assert_equal(results[1], -np.inf * x)

    aliased = custom_call("scale", [on_device], [x], attributes=DOUBLE, aliases={0: 0})
    assert "output_to_operand_aliasing" in pending_hlo(*aliased)
    torch_xla.sync()
    assert_equal(aliased[0], 2 * x)
    assert_equal(on_device, x)

    # The handler copies memory in order, so a layout shows as a permutation.
    order = (2, 0, 1)
    flat = custom_call("scale", [on_device], x.flatten(), attributes=DOUBLE, input_layouts=[order])
    assert_equal(flat, 2 * x.permute(order).flatten())
    assert_equal(custom_call("scale", [flat], x, attributes=DOUBLE, output_layouts=[order]), 4 * x)

    every_type = {
        'a "name"\n': 'text } with "quotes", \\ and é',
        "bytes": bytes(range(256)),
        "flag": True,
        "nested": {"int": -3, "float": 0.1, "small": np.uint8(200)},
        "arrays": {
            name: np.arange(3, dtype=name) for name in ("int32", "uint16", "float32", "float64")
        },
        "list": [1, 2],
        "nothing": np.array([], np.int64),
    }
    result = custom_call("scale", [on_device], x, attributes=DOUBLE | every_type)
    assert_equal(result, 2 * x)

    with pytest.raises(RuntimeError, match="Custom call 'scale' has no gradient"):
        custom_call("scale", [on_device.requires_grad_()], x, attributes=DOUBLE).sum().backward()

    # Commit a166b92 wrote this file, from exported_operations.py. Never remake it.
    exported = Path(__file__).parents[1] / "compile/export/exported_format_1_handler.pt2"
    rows = torch.randn(16, 32)
    assert_equal(torch.export.load(exported).module()(xla(rows)), 2 * rows)

    # torch_xla 2.8's way in.
    library = example["build"](EXAMPLE.with_suffix(".cu"))
    torch_xla._XLAC._xla_register_custom_call_target(
        "from_2_8", example["capsule"](library.scale_legacy), "CUDA"
    )
    opaque = struct.pack("if", x.numel(), 1.5)
    (out,) = torch_xla._XLAC._xla_custom_call(
        [on_device], "from_2_8", [x.shape], [x.dtype], False, opaque, 2, {}
    )
    assert_close(out, 1.5 * x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"aliases": {0: 1}}, "input 0 cannot alias output 1"),
        ({"aliases": {0: 0}, "input_layouts": [(1, 0)]}, "input 0 cannot alias output 0"),
        ({"input_layouts": [(0, 0)]}, "input 0 has 2 dimensions, but the layout"),
        ({"output_layouts": []}, "outputs number 1, but their layouts 0"),
        ({"attributes": {"scale": None}}, "attribute 'scale' must be"),
    ],
)
def test_bad_calls(arguments, message):
    x = torch.ones(2, 2, device="xla")
    with pytest.raises((TypeError, ValueError), match=f"Custom call 'any': {message}"):
        custom_call("any", [x], x, **arguments)


def test_an_unknown_target():
    x = torch.ones(2, device="xla")
    with pytest.raises(Exception, match="never_registered"):
        custom_call("never_registered", [x], x).cpu()
    assert (x + 1).tolist() == [2, 2]


def test_bad_registrations():
    with pytest.raises(TypeError, match="'mine' needs a PyCapsule, not c_void_p"):
        register_custom_call_target("mine", ctypes.c_void_p(1))
    with pytest.raises(ValueError, match="'mine' has stages"):
        register_custom_call_target("mine", {"prepare": None})
