"""The part of the extension that links libtorch. See Note [Views] in tensors/storage.py."""

import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

_AddNode: TypeAlias = Callable[[str, list[Tensor], Any], list[Tensor]]

# The major and minor version that it was built with.
TORCH_VERSION: tuple[int, int]

def install_answers() -> None: ...
def install_view_kernels() -> None: ...
def install_empty_kernels() -> None: ...
def install_read_kernels() -> None: ...
def give_cpu_generators() -> None: ...
def show_to_modes(name: str, key: str) -> None: ...
def replace_data_ptr(method: object) -> None: ...
def is_lazy(tensor: Tensor) -> bool:
    """Whether it is a real XLA tensor and no bare value. The functions below take only those."""

def is_fresh(tensor: Tensor) -> bool: ...
def is_like_base(tensor: Tensor) -> bool:
    """Whether its value is its storage's own."""

def is_in_base(tensor: Tensor) -> bool:
    """Whether its memory is its base. If not, it comes from a view that CUDA refuses."""

def base_of(tensor: Tensor) -> Tensor:
    """A new alias of the base. `Tensor._base` is lost by detach() and in inference mode."""

def memory_of(tensor: Tensor) -> Tensor:
    """A new alias of all that its strides and offset refer to."""

def view_at(
    tensor: Tensor, type_of: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int
) -> Tensor: ...
def value_of(tensor: Tensor) -> Tensor: ...
def write_all(tensors: Sequence[Tensor], values: Sequence[Tensor], in_place: bool) -> None: ...
def drop_old_values(tensor: Tensor) -> None:
    """An alias keeps its old value until it is next used, and a sync would compute that too."""

def settle_deferred() -> None: ...
def memory_address(tensor: Tensor) -> int: ...
def storage_address(storage_pointer: int) -> int: ...
def memory_at(address: int) -> Tensor | None: ...

class Promotion(enum.Enum):
    TO_COMMON = ...
    TO_FLOAT = ...
    OF_INTEGERS = ...
    OF_TENSORS = ...

def wrap_casts_to_bytes() -> None: ...
def take_scalars(name: str, shaped_like: int) -> None: ...
def promote_operands(name: str, promotion: Promotion, operands: Sequence[int]) -> None: ...

class Rule(enum.Enum):
    ROW_MAJOR = ...
    POINTWISE = ...
    LIKE_INPUT = ...
    INPUT_FORMAT = ...
    LIKE_INPUT_FORMAT = ...
    ANY_FORMAT = ...
    COMMON_FORMAT = ...
    META = ...
    ALWAYS_META = ...
    UNKNOWN = ...
    ALWAYS_UNKNOWN = ...

def follow_rule(name: str, key: str, rule: Rule, inputs: Sequence[int]) -> None: ...
def apply_rule(
    name: str, rule: Rule, inputs: Iterable[Tensor], results: Iterable[Tensor]
) -> None: ...
def try_to_lay_out(result: Tensor, strides: Sequence[int]) -> bool:
    """False if they leave gaps or repeat elements. If not, `result` has no aliases from now on."""

def unknown_since(tensor: Tensor) -> str | None: ...

class LazyGraph:
    def __init__(
        self,
        *,
        operation: str,
        element_type: Callable[[Tensor], str],
        convert: Callable[[Tensor, str], Tensor],
        in_eager_mode: Callable[[], bool],
        add_node: _AddNode,
        add_and_run_node: _AddNode,
    ) -> None: ...
    def apply(
        self, computation: Any, type_names: tuple[str, ...], inputs: Iterable[Tensor]
    ) -> list[Tensor]:
        """Adds a node. Inputs of other XLA types are converted."""

def signature_of(value: object) -> tuple[Hashable, list[Tensor]]:
    """Of nested lists and tuples: a key of all but the tensors' contents, and the tensors."""

def make_shortcut(
    *,
    settings: Sequence[tuple[object, str]],
    tensor_type: type,
    parameter_type: type,
    constexpr_type: type,
    dtype_type: type,
    graph: LazyGraph,
    table: str,
    dynamo_hook: Callable[[], object],
    outside_dynamo: Callable[..., Any],
    checked_attributes: tuple[str, ...],
    needs_checks: Callable[[Any], bool],
    this_thread: object,
    call_grid: Callable[..., Any],
    count: Callable[[], object],
) -> Callable[..., Any]:
    """Makes `repeat(otherwise, function, grid, *args, **kwargs)`.

    That launches and gives the compiled kernel, if it has seen such a launch. If not, it gives
    `otherwise(function, grid, fingerprint, *args, **kwargs)`.

    The fingerprint is a key and a tensor of each storage, or None if the launch is not plain. The
    key covers `settings`: attributes, whose owner None is the function.
    """
