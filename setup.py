"""Builds the extension. pyproject.toml has everything else."""

from glob import glob
from runpy import run_path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

FOLDERS = run_path("scripts/headers.py")["FOLDERS"]
FLAGS = ["-O2", *(f"-isystem{folder}" for folder in FOLDERS.values())]
WITH_TORCH = set(glob("csrc/torch/*"))

ParallelCompile().install()

setup(
    ext_modules=[
        Pybind11Extension(
            "torch_xla_triton._C",
            sorted(set(glob("csrc/**/*.cc", recursive=True)) - WITH_TORCH),
            depends=sorted(set(glob("csrc/**/*.h", recursive=True)) - WITH_TORCH),
            include_dirs=["."],
            cxx_std=17,
            extra_compile_args=FLAGS,
            libraries=["dl"],
        ),
        # It reads private fields of PyTorch's classes. `import torch` has loaded the libraries.
        Pybind11Extension(
            "torch_xla_triton._tensors",
            ["csrc/torch/unity.cc"],
            depends=sorted([*WITH_TORCH, *glob("csrc/linking/*")]),
            include_dirs=[".", str(FOLDERS["torch"] / "torch/csrc/api/include")],
            cxx_std=17,
            extra_compile_args=[*FLAGS, "-fno-access-control", "-DAT_PER_OPERATOR_HEADERS"],
            library_dirs=[str(FOLDERS["torch"].parent / "lib")],
            libraries=["c10", "torch_cpu", "torch_python", "dl"],
        ),
    ]
)
