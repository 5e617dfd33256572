# Every target installs what it needs, into .venv and build. docs/contributing describes them.

PYTHON_VERSION ?= >=3.11,<3.14
# PyPI's torch brings CUDA 12 libraries, which the CUDA 12 plugin shares on any newer driver.
CUDA_EXTRA ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),cuda12)
# A Triton release to run in place of the one that torch pins.
TRITON ?=
# A release of transformers to run in place of the one that pyproject.toml pins.
TRANSFORMERS ?=
PYTEST_ARGS ?= --numprocesses=2
BENCHMARK_ARGS ?=
CONFORMANCE_ARGS ?=

UV := build/uv/bin/uv
VENV := .venv/installed
OTHER_RELEASES := $(TRITON:%=build/triton-%) $(TRANSFORMERS:%=build/transformers-%)
# torch_xla links libpython, which the Pythons of conda and uv keep off the loader's path.
RUN := LD_LIBRARY_PATH=$(abspath .venv/lib)$(LD_LIBRARY_PATH:%=:%) \
  $(if $(TRITON)$(TRANSFORMERS),PYTHONPATH=$(subst $() ,:,$(abspath $(OTHER_RELEASES)))) .venv/bin/python
CONDA_INSTALL = micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge
CSRC := $(wildcard csrc/*.cc csrc/*/*.cc csrc/*/*.h)
CPP_FILES := $(CSRC) $(wildcard test/cpp/*.cc test/cpp/*.h examples/*/*.cu)

.PHONY: demo install test test-python test-cpp sweeps libraries conformance lint format check-packages bazel benchmark clean
.DELETE_ON_ERROR:

demo: install
	$(RUN) examples/vector_add.py

install: $(VENV) $(OTHER_RELEASES)

test: test-cpp test-python

test-python: install
	$(RUN) -m pytest $(PYTEST_ARGS)

sweeps: install
	$(RUN) -m pytest --sweeps -m sweep $(PYTEST_ARGS)

libraries: install build/libraries
	PYTHONPATH=$(abspath build/libraries) $(RUN) -m pytest --sweeps test/libraries $(PYTEST_ARGS)

conformance: install
	PATH="$$PATH:$(abspath build/uv/bin)" $(RUN) -m conformance $(CONFORMANCE_ARGS)

lint: $(VENV) build/actionlint
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/clang-format --dry-run --Werror $(CPP_FILES)
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache --no-logo
	build/actionlint/bin/actionlint -shellcheck build/actionlint/bin/shellcheck
	build/actionlint/bin/shellcheck .ci/run $(filter-out %.py,$(wildcard scripts/*))

format: $(VENV)
	.venv/bin/ruff check --fix-only
	.venv/bin/ruff format
	.venv/bin/clang-format -i $(CPP_FILES)

check-packages: $(UV)
	UV=$(abspath $(UV)) scripts/check-packages '$(PYTHON_VERSION)'

bazel: build/bazel build/headers.txt
	micromamba run --prefix $(abspath build/bazel) bazel --batch test //...

benchmark: install build/peers/installed build/torchao
	PYTHONPATH=$(abspath build/torchao) $(RUN) -m benchmarks --peer-python $(abspath build/peers/bin/python) $(BENCHMARK_ARGS)

clean:
	rm -rf .venv build dist *.egg-info torch_xla_triton/*.so

$(UV):
	python3 -m venv build/uv
	build/uv/bin/pip install --quiet 'uv>=0.9'

$(VENV): pyproject.toml setup.py $(CSRC) | $(UV)
	$(UV) venv --quiet --allow-existing --python '$(PYTHON_VERSION)' .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --group lint \
	  --reinstall-package torch_xla_triton --editable '.[test$(CUDA_EXTRA:%=,%)]'
	ln -sf "$$(dirname "$$(realpath .venv/bin/python)")"/../lib/libpython3.*.so.1.0 .venv/lib
	touch $@

build/triton-%: | $(VENV)
	$(UV) pip install --quiet --python .venv --compile-bytecode --no-deps --target $@ triton==$*

# With its dependencies, which change from release to release. Tests import few of its many files.
build/transformers-%: | $(VENV)
	$(UV) pip install --quiet --python .venv --target $@ transformers==$*

# Two of them would otherwise compile CUDA C++, which their Triton modules do not need.
build/libraries: pyproject.toml | $(VENV)
	$(foreach name,MAMBA FLASH_ATTENTION,$(name)_SKIP_CUDA_BUILD=TRUE $(name)_FORCE_BUILD=TRUE) \
	  $(UV) pip install --quiet --python .venv --no-deps --no-build-isolation --target $@ \
	  --group libraries
	touch $@

build/headers.txt: pyproject.toml scripts/headers.py | $(UV)
	$(UV) venv --quiet --clear --python '$(PYTHON_VERSION)' build/headers
	build/headers/bin/python -c 'import sys, tomllib; \
	  print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
	  < pyproject.toml | $(UV) pip install --quiet --python build/headers --no-deps -r -
	build/headers/bin/python scripts/headers.py > $@

# Its float8 training is plain Python, which both sides of the benchmark take from here.
build/torchao: | $(VENV)
	$(UV) pip install --quiet --python .venv --no-deps --target $@ torchao==0.15.0

build/peers/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --python 3.12 $(@D)
	$(UV) pip install --quiet --python $(@D) --group peers
	touch $@

build/actionlint:
	$(CONDA_INSTALL) actionlint=1.7.12 shellcheck

build/bazel:
	$(CONDA_INSTALL) bazel=$(file < .bazelversion)

include test/cpp/tests.mk
