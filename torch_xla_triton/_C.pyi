from collections.abc import Callable, Sequence

from torch import Tensor

# The address of a C++ function, for `_tensors.install_executor`.
SET_EXECUTION_REQUEST: int

# `Changes` in csrc/pjrt/adapter.h.
Changes = tuple[bytes, bytes, list[tuple[int, int]], int, list[int]]

class Rehearsal:
    options: bytes
    def optimize(self, program: bytes) -> bytes: ...

class Plugin:
    def __init__(self, path: str) -> None: ...
    @property
    def api_version(self) -> tuple[int, int]: ...
    def adapt(
        self,
        platform_name: str,
        compile_options: bytes,
        store: object,
        rewrite: Callable[[bytes, int, Rehearsal], Changes],
    ) -> None: ...
    def register_gpu_kernels(self, record: bool, blocking: bool) -> None: ...
    def register_host_kernels(self, interpreter: Callable[..., None]) -> None: ...
    def register_handler(
        self, name: str, instantiate: object, prepare: object, initialize: object, execute: object
    ) -> None: ...
    def register_legacy_function(self, name: str, function: object, on_gpu: bool) -> None: ...

class DeviceInfo:
    ordinal: int
    name: str
    capability: int
    multiprocessors: int
    max_shared_bytes: int
    max_registers: int
    clock_khz: int
    memory_clock_khz: int
    memory_bus_bits: int
    torch_properties: dict[str, int]

class Loan:
    @property
    def is_over(self) -> bool:
        """Whether XLA has finished with the memory."""

def without_transfer(upload: Callable[[], Tensor], address: int) -> tuple[Tensor, Loan]:
    """Calls `upload`, whose tensor gets the memory at `address`, or new memory if that is 0."""

def explain_failures_with(
    explain: Callable[[bytes, list[int], list[int]], Sequence[tuple[int, int | str]]],
) -> None:
    """csrc/pjrt/failures.h describes this function and the next."""

def take_failure(waits: bool) -> str | None: ...
def spin_while_running() -> None: ...
def early_downloads() -> int: ...
def refuse_to_start(reason: str) -> None: ...
def leave_plugin_to_parent() -> None: ...
def reset_peak_at_next_query() -> None: ...
def supply_all_to_all(plugin_path: str) -> None: ...
def watch_executions(seconds: float) -> None: ...
def driver_version() -> int: ...
def list_devices() -> list[DeviceInfo]: ...
def load_kernel(
    digest: str,
    symbol: str,
    cubin: bytes,
    parameter_sizes: Sequence[int],
    threads: int,
    shared_bytes: int,
    cluster: Sequence[int],
    cooperative: bool,
    ordinals: Sequence[int],
) -> None: ...
def blocks_per_multiprocessor(digest: str) -> int: ...
def gpu_handler_calls() -> int: ...
def watch_compilations(start: Callable[[bytes, int], Callable[[], None]]) -> None:
    """`start` gets each HloModuleProto and the waiting thread. Its result is called at the end."""
