"""Builds the extension. pyproject.toml has everything else."""

from glob import glob
from importlib.metadata import distribution

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

HEADER_FOLDERS = {
    "jaxlib": "jaxlib/include",
    "xla-cpu-pjrt": "xla_plugins/xla_cpu_pjrt/include",
}

ParallelCompile().install()

setup(
    ext_modules=[
        Pybind11Extension(
            "torch_xla_triton._C",
            sorted(glob("csrc/**/*.cc", recursive=True)),
            depends=sorted(glob("csrc/**/*.h", recursive=True)),
            include_dirs=["."],
            cxx_std=17,
            extra_compile_args=[
                "-O2",
                *(
                    f"-isystem{distribution(package).locate_file(folder)}"
                    for package, folder in HEADER_FOLDERS.items()
                ),
            ],
            libraries=["dl"],
        )
    ]
)
