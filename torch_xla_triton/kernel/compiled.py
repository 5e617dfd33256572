"""A kernel that Triton has compiled, and the variants of it that we need."""

import functools
import hashlib
import itertools
import re
import warnings
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import Language
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler import make_backend
from triton.runtime.cache import get_cache_manager

from torch_xla_triton.kernel import access, address_sources, ptx, signature

# Among the paths of the scalars that a binary takes by address, this stands for its grid.
GRID = (-1,)
# And this for its place in a larger grid, of which it runs a part. See Note [Sharded launches].
PART = (-2,)

# Triton appends a pointer to global scratch memory, and one to the profiler's.
_SCRATCH_POINTERS = [signature.POINTER_BYTES] * 2
_BUNDLED_LIBDEVICE = "triton/backends/nvidia/lib/libdevice.10.bc"


class Kernel:
    """What lowering needs to know of a `CompiledKernel`. Get one through `Kernel.of`."""

    @staticmethod
    def of(compiled: Any) -> "Kernel":
        if "_xla_kernel" not in compiled.__dict__:
            compiled.__dict__.setdefault("_xla_kernel", Kernel(compiled))
        return compiled._xla_kernel

    def __init__(self, compiled: Any) -> None:
        metadata = compiled.metadata
        self.compiled = compiled
        self.function = getattr(compiled.src, "fn", None)
        self.name: str = getattr(self.function, "__name__", metadata.name)
        self.argument_count = len(compiled.src.signature)
        self.leaves = signature.read_leaves(compiled)
        self.memory = [leaf for leaf in self.leaves if leaf.is_memory]
        self.scalars = [leaf for leaf in self.leaves if not leaf.is_memory]
        self.threads: int = 32 * metadata.num_warps
        self.shared_bytes: int = metadata.shared
        self.cluster = tuple(getattr(metadata, "cluster_dims", (metadata.num_ctas, 1, 1)))
        self.cooperative: bool = metadata.launch_cooperative_grid
        self.scratch_bytes_per_program: int = metadata.global_scratch_size * metadata.num_ctas
        self.access = self._analyze()
        # None unless it may take a table of pointers.
        self.address_sources = self._find_address_sources()
        self._check_supported()
        self._without_hints: dict[frozenset[tuple[int, ...]], Kernel] = {frozenset(): self}
        self._binaries: dict[frozenset[tuple[int, ...]], Binary] = {}

    def describe(self, problem: str, leaf: signature.Leaf | None = None) -> str:
        subject = f": argument '{leaf.name}'" if leaf else ""
        return f"Triton kernel '{self.name}'{subject} {problem}"

    def _analyze(self) -> access.Access:
        if access.is_overridden_late(self.compiled):
            return access.Access((True,) * len(self.memory), False, makes_pointers=False)
        try:
            found = access.analyze(self.compiled)
            if len(found.written) != len(self.memory):
                raise ValueError("its IR and its signature disagree")
            return found
        except Exception as error:
            warnings.warn(
                self.describe(f"could not be analysed ({error!r}): all tensors count as written."),
                stacklevel=1,
            )
            return access.Access(
                (True,) * len(self.memory), has_effects=False, makes_pointers=False
            )

    def _find_address_sources(self) -> address_sources.Sources | None:
        if not self.access.makes_pointers:
            return None
        try:
            return address_sources.find(self.compiled, self.leaves)
        except address_sources.Untraceable:
            raise NotImplementedError(
                self.describe(
                    "makes a pointer from a number that cannot be traced to an argument. An XLA"
                    " tensor has no address until its graph runs: load addresses as 64-bit integers"
                    " from a table of data_ptr() values, in a function that is inlined."
                )
            ) from None

    def _check_supported(self) -> None:
        if self.compiled.metadata.profile_scratch_size:
            raise NotImplementedError(
                self.describe("is instrumented, which XLA launches do not support.")
            )
        for leaf in self.memory:
            if leaf.tma and leaf.tma.get("is_im2col"):
                raise NotImplementedError(
                    self.describe("is an im2col descriptor, which is not supported.", leaf)
                )
        text = self.compiled.asm.get("ptx")
        expected = self.parameter_sizes()
        # PTX that was written by hand may leave out the pointers to scratch memory.
        if text and ptx.parameter_sizes(text) not in (expected, expected[:-1], expected[:-2]):
            raise NotImplementedError(
                self.describe(
                    f"takes parameters that we do not expect of Triton {triton.__version__}."
                )
            )

    def parameter_sizes(self, indirect: frozenset[tuple[int, ...]] = frozenset()) -> list[int]:
        sizes = (
            [signature.POINTER_BYTES] if leaf.path in indirect else leaf.sizes
            for leaf in self.leaves
        )
        added = [signature.POINTER_BYTES] * (
            len(indirect & {GRID, PART}) + len(self.moving(indirect))
        )
        return [*itertools.chain.from_iterable(sizes), *_SCRATCH_POINTERS, *added]

    def moving(self, indirect: frozenset[tuple[int, ...]]) -> list[int]:
        """The positions in `memory` of the pointers whose offsets come from memory."""
        return [i for i, leaf in enumerate(self.memory) if leaf.path in indirect]

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The options that it was compiled with."""
        options = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in self.compiled.metadata._asdict().items()
            if name in CUDAOptions.__dataclass_fields__
        }
        # Warp specialization adds its warps to the metadata's count.
        if asked := re.search(r'"ttg.num-warps" = (\d+)', self.compiled.asm.get("ttgir", "")):
            options["num_warps"] = int(asked[1])
        # Triton's cache names the file of the installation that filled it, which may be gone.
        options["extern_libs"] = tuple(
            (name, path)
            for name, path in options["extern_libs"]
            if not path.endswith(_BUNDLED_LIBDEVICE)
        )
        return options

    @functools.cached_property
    def constants(self) -> dict[str, Any]:
        names = list(self.compiled.src.signature)
        return {
            names[first] + "".join(f"[{index}]" for index in rest): value
            for (first, *rest), value in getattr(self.compiled.src, "constants", {}).items()
        }

    @functools.cached_property
    def family(self) -> str:
        """The same for all kernels that differ only in which arguments are multiples of 16."""
        if self.function is None:
            return self.compiled.hash
        return f"{self._source({}).hash()} {self.options}"

    def _source(self, hints: dict[tuple[int, ...], Any]) -> Any:
        source = self.compiled.src
        return type(source)(source.fn, source.signature, source.constants, hints)

    def without_hints(self, paths: frozenset[tuple[int, ...]]) -> "Kernel":
        """What Triton compiles when the arguments at `paths` are not multiples of 16."""
        if paths not in self._without_hints:
            hints: dict[tuple[int, ...], Any] = {
                path: [] if path in paths else hint
                for path, hint in self.compiled.src.attrs.items()
            }
            compiled = triton.compile(
                self._source(hints), self.compiled.metadata.target, self.options
            )
            self._without_hints[paths] = Kernel.of(compiled)
        return self._without_hints[paths]

    def binary(self, indirect: frozenset[tuple[int, ...]]) -> "Binary":
        """The binary that loads the scalars, and the pointers' offsets, at the paths `indirect`."""
        if indirect not in self._binaries:
            cubin = self._assemble(indirect) if indirect else self.compiled.kernel
            digest = hashlib.sha256(f"{self.compiled.hash}{sorted(indirect)}".encode() + cubin)
            self._binaries[indirect] = Binary(self, indirect, cubin, digest.hexdigest()[:32])
        return self._binaries[indirect]

    def _assemble(self, indirect: frozenset[tuple[int, ...]]) -> bytes:
        starts = itertools.accumulate((len(leaf.sizes) for leaf in self.leaves), initial=0)
        position = dict(zip(self.leaves, starts, strict=False))
        scalars = [position[leaf] for leaf in self.scalars if leaf.path in indirect]
        if "ptx" not in self.compiled.asm:
            raise NotImplementedError("its PTX was not kept")
        text = ptx.load_from_memory(self.compiled.asm["ptx"], scalars)
        pointers = [position[self.memory[index]] for index in self.moving(indirect)]
        if GRID in indirect:
            if self.cooperative or self.compiled.metadata.num_ctas > 1:
                raise NotImplementedError("its programs run together, so none can leave early")
            text = ptx.load_grid_from_memory(text)
        if PART in indirect:
            text = ptx.run_part_of_grid(text)
        text = ptx.add_offsets_from_memory(text, pointers)
        has_more = GRID in indirect or PART in indirect or pointers
        if has_more and ptx.parameter_sizes(text) != self.parameter_sizes(indirect):
            raise NotImplementedError("its PTX leaves out the pointers to scratch memory")

        cache = get_cache_manager(hashlib.sha256((self.compiled.hash + text).encode()).hexdigest())
        path = cache.get_file("indirect.cubin")
        if path is None:
            backend = make_backend(self.compiled.metadata.target)
            stages: dict[str, Any] = {}
            backend.add_stages(stages, backend.parse_options(dict(self.options)), Language.TRITON)
            path = cache.put(
                stages["cubin"](text, self.compiled.metadata._asdict()), "indirect.cubin"
            )
        with open(path, "rb") as file:
            return file.read()


@dataclass(frozen=True, eq=False)
class Binary:
    kernel: Kernel
    indirect: frozenset[tuple[int, ...]]
    cubin: bytes
    # Stands for the binary in HLO, and so in every hash of a graph.
    digest: str

    @property
    def symbol(self) -> str:
        return self.kernel.compiled.metadata.name
