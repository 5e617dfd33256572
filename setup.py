"""Builds the extension. pyproject.toml has everything else."""

from glob import glob
from runpy import run_path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

HEADER_FOLDERS = run_path("scripts/headers.py")["FOLDERS"].values()

ParallelCompile().install()

setup(
    ext_modules=[
        Pybind11Extension(
            "torch_xla_triton._C",
            sorted(glob("csrc/**/*.cc", recursive=True)),
            depends=sorted(glob("csrc/**/*.h", recursive=True)),
            include_dirs=["."],
            cxx_std=17,
            extra_compile_args=["-O2", *(f"-isystem{folder}" for folder in HEADER_FOLDERS)],
            libraries=["dl"],
        )
    ]
)
