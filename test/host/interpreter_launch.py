"""Compiles a kernel for a GPU that is not there, and interprets it on CPU tensors."""

import struct

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton.host.interpreter import Descriptor, Region, check_interpretable, interpret

SCALAR_FORMATS = {"u1": "?", "i1": "?", "i32": "i", "i64": "q", "u64": "Q", "fp32": "f"}


class Launch:
    """Arguments that are not tensors, descriptors, numbers or tuples become constants."""

    def __init__(self, kernel, *args, options=None, read_only=(), **constants):
        self.leaves, self.regions = [], []
        self._args = args  # Keeps the memory alive.
        self._read_only = read_only
        self._constants = {(kernel.arg_names.index(k),): v for k, v in constants.items()}
        signature = dict.fromkeys(kernel.arg_names, "constexpr")
        for position, value in enumerate(args):
            signature[kernel.arg_names[position]] = self._add(value, (position,))
        self.compiled = triton.compile(
            ASTSource(kernel, signature, self._constants),
            target=GPUTarget("cuda", 90, 32),
            options=options,
        )

    def _add(self, value, path):
        if isinstance(value, tuple):
            types = [self._add(item, (*path, i)) for i, item in enumerate(value)]
            return type(value)(*types) if hasattr(value, "_fields") else tuple(types)
        if isinstance(value, torch.Tensor):
            self.leaves.append(self._address(value))
        elif isinstance(value, TensorDescriptor):
            layout = tuple(value.shape), tuple(value.strides), value.padding == "nan"
            self.leaves.append(Descriptor(self._address(value.base), *layout))
            return f"tensordesc<{mangle_type(value.base)[1:]}{list(value.block_shape)}>"
        elif isinstance(value, int | float):
            self.leaves.append(struct.pack("<" + SCALAR_FORMATS[mangle_type(value)], value))
        else:
            self._constants[path] = value
            return "constexpr"
        return mangle_type(value)

    def _address(self, tensor):
        writable = not any(tensor is other for other in self._read_only)
        self.regions.append(Region(tensor.data_ptr(), tensor.nbytes, writable))
        return tensor.data_ptr()

    def run(self, grid=(1,)):
        check_interpretable(self.compiled)
        interpret(self.compiled, (*grid, 1, 1)[:3], self.leaves, self.regions)


def launch(kernel, *args, grid=(1,), **keywords):
    Launch(kernel, *args, **keywords).run(grid)


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_equal(actual, expected):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)
