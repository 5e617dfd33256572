"""Builds scale.cu, registers its two functions and calls them. XLA's headers come from jaxlib."""

import ctypes
import struct
import subprocess
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
import torch_xla

import torch_xla_triton


def build(source: Path) -> ctypes.CDLL:
    on_host = torch_xla.runtime.device_type() == "HOST"
    compiler = (
        ["c++", "-fPIC", "-xc++"] if on_host else ["nvcc", "-arch=native", "-Xcompiler=-fPIC"]
    )
    headers = distribution("jaxlib").locate_file("jaxlib/include")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/library.so"
        subprocess.run(
            [*compiler, "-std=c++17", "-shared", "-w", f"-I{headers}", source, "-o", library],
            check=True,
        )
        return ctypes.CDLL(library)


def capsule(function: object) -> object:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    return signature(("PyCapsule_New", ctypes.pythonapi))(function, None, None)


def main() -> None:
    torch_xla_triton.init()
    library = build(Path(__file__).with_suffix(".cu"))
    torch_xla_triton.register_custom_call_target("scale", capsule(library.scale_handler))
    torch_xla_triton.register_custom_call_target(
        "old_scale", capsule(library.scale_legacy), legacy=True
    )

    x = torch.randn(1000, device="xla")
    tripled = torch_xla_triton.custom_call("scale", [x], x, attributes={"factor": np.float32(3)})
    opaque = struct.pack("if", len(x), 0.5)
    result = torch_xla_triton.custom_call(
        "old_scale", [tripled + 1], x, attributes={"opaque": opaque}
    )
    torch_xla.sync()
    torch.testing.assert_close(result.cpu(), (3 * x.cpu() + 1) / 2)
    print("Both custom calls gave the right result.")


if __name__ == "__main__":
    main()
