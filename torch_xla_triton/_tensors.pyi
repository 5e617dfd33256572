"""The part of the extension that links libtorch. See Note [Views] in tensors/storage.py."""

import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from torch import Tensor, dtype

_AddNode: TypeAlias = Callable[[str, list[Tensor], Any], list[Tensor]]

# The major and minor version that it was built with.
TORCH_VERSION: tuple[int, int]

def take_overrides() -> list[tuple[str, str, str]]:
    """The operator, dispatch key and source file of each kernel installed since the last call."""

def install_answers() -> None: ...
def install_view_kernels() -> None: ...
def copy_gradients_of_rebuilt_views() -> None: ...
def install_empty_kernels() -> None: ...
def install_read_kernels() -> None: ...
def give_cpu_generators() -> None: ...
def salt_node_hashes(kind: str, salt: str | None) -> None: ...
def allow_salted_nodes(path_of_xlac: str) -> None: ...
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
def trimmed(padded: Tensor, sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    """The first `sizes` elements of `padded`, which is cut only when something uses the result."""

def padded_value(tensor: Tensor) -> Tensor | None:
    """What `trimmed` made the tensor from, unless that has been cut since."""

def known_value(tensor: Tensor) -> Tensor | None:
    """A CPU tensor that must not be written. See Note [Known values]."""

def are_the_same_fill(first: Tensor, second: Tensor) -> bool:
    """Whether both are pending, and repeat the same constant in the same shape."""

def are_alone_in_storages(values: Sequence[Any], positions: Sequence[int]) -> bool:
    """Whether each XLA tensor at one of the positions shares its storage with no other value."""

def write_all(tensors: Sequence[Tensor], values: Sequence[Tensor], in_place: bool) -> None: ...
def drop_old_values(tensor: Tensor) -> None:
    """An alias keeps its old value until it is next used, and a sync would compute that too."""

def discard(tensor: Tensor) -> None:
    """Frees its storage's value. Its aliases let go of theirs when the next graph runs."""

def settle_deferred() -> None: ...
def set_deferring(wanted: bool) -> bool: ...
def memory_address(tensor: Tensor) -> int: ...
def storage_address(storage_pointer: int) -> int: ...
def issued_addresses() -> tuple[int, int]: ...
def memory_at(address: int) -> Tensor | None: ...

class PositionMode(enum.Enum):
    """See Note [Positions], and csrc/torch/positions.h."""

    LEARNED = ...
    ONE_GRAPH = ...
    FIXED = ...
    MOVING = ...

def set_position_mode(mode: PositionMode) -> PositionMode: ...
def forget_positions() -> None:
    """Forgets what was learned of shapes, though not of living storages."""

def is_moving(tensor: Tensor) -> bool: ...
def is_waiting_piece(tensor: Tensor) -> bool: ...
def install_moving_slices(
    are_possible: Callable[[dtype], bool],
    take: Callable[[Tensor, list[int], list[int]], Tensor],
    put: Callable[[Tensor, list[int], Tensor], Tensor],
) -> None: ...

class Step(enum.Enum):
    COPY = ...
    MOVE = ...
    ARITHMETIC = ...

def follow_on_host(name: str, step: Step) -> None: ...
def answer_from_known_values(may_answer: Callable[[], bool]) -> None: ...
def keep_labels_across(sync: Callable[[], None]) -> None: ...

class Promotion(enum.Enum):
    COMMON = ...
    FLOAT = ...  # An integer common dtype becomes the default floating-point one.
    OF_INTEGERS = ...  # Only if the common dtype is an integer's.
    OF_TENSORS = ...  # Numbers count towards the common dtype, but stay as they are.

def promote_concatenations() -> None: ...
def clamp_to_infinities(name: str) -> None: ...
def wrap_casts_to_bytes() -> None: ...
def divert_complex(name: str, takes_single_precision: bool, formula: Any, /) -> None: ...
def repair_complex_copies() -> None: ...
def check_arguments(
    name: str,
    key: str,
    on_meta: bool,
    on_python_meta: bool,
    miniature_size: int,
    limits: Sequence[tuple[int, int]],
    is_certain: Callable[[str, str], bool],
    own_check: Callable[..., bool | None] | None,
) -> None:
    """Installs the trials of Note [Argument checks]. A `miniature_size` of 0 means no miniature.

    `limits` are the positions of the integers that shrink with it, each with its largest value.
    `is_certain` gets a trial's name and its error's message.
    """

def set_checking(is_on: bool) -> bool:
    """For this thread. Gives the earlier setting."""

def prepare_repeats(torch_xla: str) -> None: ...
def repeat_calls(name: str, key: str) -> None:
    """Installs the layer of Note [Repeated operators]."""

def skip_repeated_meta_runs(name: str) -> None:
    """See csrc/torch/meta_runs.h."""

def allow_repeats(is_allowed: bool) -> None: ...
def forget_repeats() -> None: ...
def note_unrepeatable() -> None:
    """The operators that this thread is inside depend on more than their arguments and modes."""

def take_scalars(name: str, shaped_like: int) -> None: ...
def add_numbers_in_float32(name: str) -> None: ...
def promote_operands(name: str, promotion: Promotion, operands: Sequence[int]) -> None: ...
def live_objects(types: tuple[type, ...]) -> list[Any]:
    """Those of these types that the garbage collector tracks, frozen or not. It stays as it is."""

def operator_modes() -> int:
    """Equal for equal settings, of those that change what an operator computes."""

def products_may_use_tf32() -> bool: ...
def must_be_portable() -> bool:
    """Whether what is traced is meant for other runtimes, which lack our kernels."""

def set_portable(wanted: bool) -> bool: ...
def override_tf32(is_allowed: bool) -> None:
    """For products and for convolutions, each until PyTorch's own setting for it changes."""

def divert_product(name: str, function: Callable[..., Any]) -> None:
    """`function` takes the calls on XLA whose settings ask for other than the default precision."""

def divert_convolution(name: str, function: Callable[..., Any]) -> None: ...

class Determinism(enum.Enum):
    NOTHING = ...
    CONVOLUTIONS = ...
    EVERYTHING = ...

def mark_deterministic_nodes(path_of_xlac: str) -> None: ...
def determinism_of_last_graph() -> Determinism:
    """The most that was asked for while any part was traced of the graph that is being compiled."""

class Cast(enum.Enum):
    NOTHING = ...
    LOWER_PRECISION = ...
    FLOAT32 = ...
    FLOAT32_BY_DEFAULT = ...
    WIDEST = ...

def cast_under_autocast(name: str, cast: Cast) -> None: ...

class Rule(enum.Enum):
    ROW_MAJOR = ...  # Whatever the inputs.
    POINTWISE = ...  # Sorted by the inputs' strides, the first input first.
    LIKE_INPUT = ...  # As `torch.preserve_format` does.
    INPUT_FORMAT = ...  # Channels last, if the first input looks so.
    LIKE_INPUT_FORMAT = ...  # The same, but unknown for an input in a third order.
    ANY_FORMAT = ...  # Channels last, if any input looks so.
    COMMON_FORMAT = ...  # Channels last, if all inputs look so.
    META = ...  # As the kernel for meta tensors says, unless the inputs are in row-major order.
    ALWAYS_META = ...
    UNKNOWN = ...  # Unless the inputs are in row-major order.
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

    def update(
        self,
        computation: Any,
        type_names: tuple[str, ...],
        inputs: Iterable[Tensor],
        targets: list[Tensor],
    ) -> None:
        """`apply`, whose results replace the values of `targets` as in-place operators would."""

def counts_among(dictionaries: Iterable[dict[Any, Any]]) -> list[Tensor]:
    """Their values that are CPU tensors with no dimensions."""

def read_counts(counts: Iterable[Tensor]) -> list[Any]:
    """The `item()` of each."""

def advance_counts(counts: Iterable[Tensor]) -> None:
    """Adds 1 to each."""

def are_plain_floats(tensors: Iterable[Tensor]) -> bool:
    """Whether each is a floating-point XLA tensor or parameter, of no other subclass."""

def note_items(
    state: tuple[Any, ...],
    visit: Callable[[Any, Any, int], None],
    items: Iterable[tuple[Any, Any]],
    name: str | None,
    depth_left: int,
) -> None:
    """`Snapshot._items` with no paths. `state` is a `_WalkState` of steps/watching.py.

    It walks plain values, XLA tensors, small built-in containers and plain objects. For any other
    value it calls `visit(value, name, depth_left)`.
    """

def reuse_small_blocks(libraries: Sequence[str]) -> None:
    """Lets a thread that traces keep the small blocks of memory that these libraries free."""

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

def install_executor(
    path_of_xlac: str,
    path_of_libtorch: str,
    set_request: int,
    sync: Callable[[bool], None],
    forget_collectives: Callable[[], None],
    recover: Callable[[int], str],
    run_varying: Callable[[list[Tensor], int, bool], list[Tensor]],
) -> None: ...
def sync(start: Callable[[], None]) -> None:
    """`start` calls one of torch_xla's syncs. See Note [What runs]."""

def compute(tensors: Sequence[Tensor]) -> None: ...
def run_recorded(
    inputs: Sequence[Tensor], given_up: Sequence[int], start: Callable[[], list[Tensor]]
) -> list[Tensor]: ...
def report_for(results: Sequence[Tensor]) -> Tensor | None:
    """The last result of their graph, if that may have checks. See Note [Checks]."""

def before_next_read(function: Callable[[list[Tensor]], None]) -> None:
    """This thread's next read calls it, with what it reads. The caller keeps it alive."""

def now() -> int:
    """The id of the newest value. These serve as times."""

def last_settled() -> int:
    """All of this thread's writes before that time have been computed."""

def start_of_forward(result: Tensor) -> int: ...
def take_writes() -> list[tuple[Tensor, list[tuple[int, Tensor]], bool]]:
    """The fields of `_Written` in steps/recovery.py. The writes can no longer be taken again."""

def allow_queueing_in_caller(within_seconds: float) -> None:
    """csrc/torch/attempts.h describes this function and the next."""

def note_wait() -> None: ...
def set_pending_aside() -> None: ...
def is_set_aside(tensor: Tensor) -> bool: ...
def depends_on(results: Sequence[Tensor], others: Sequence[Tensor]) -> bool: ...
def install_boundaries(may_run: Callable[[], bool], on_next_round: Callable[[], None]) -> None: ...
def watch_cpu_trips(torch_xla: str, on_trip: Callable[[str, bool], None]) -> None: ...
def before_backward() -> None: ...
def after_backward(loss: Tensor) -> None: ...
def note_update() -> None: ...
def note_count(count: int) -> None: ...
def forget_variation() -> None: ...
def mark_edge(tensor: Tensor, is_result: bool) -> None: ...

class CutLimits:
    """csrc/torch/cut_limits.h describes these."""

    pending_nodes: int
    pending_bytes: int
    pending_loop_size: int
    loop_rounds: int
    loop_size: int
    part_size: int
    longest_part: int
    compiled_sizes: int

cut_limits: CutLimits

def acquire_lock() -> None: ...
def release_lock() -> None: ...
def guard_operators() -> None: ...
def guard_function(function: Callable[..., Any]) -> None: ...
def stop_other_threads() -> None: ...
def refuse_operators() -> None: ...
