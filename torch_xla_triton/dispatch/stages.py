"""The stages at which an operator can have a layer, in the order in which a call meets them."""

import enum


class Stage(enum.Enum):
    """Each belongs to a key of PyTorch's dispatcher, unless its comment names several."""

    # These three come first at each key that they use. The first two are installed only once a
    # program needs them.
    USER_MODES = enum.auto()
    CUDA_COPIES = enum.auto()
    LOCK = enum.auto()

    # This one comes next. See Note [Repeated operators].
    REPEAT = enum.auto()

    AUTOCAST = enum.auto()
    # At functionalization, or at the first key where another layer would take the call away.
    ARGUMENTS = enum.auto()

    # Above autograd, where views are views. `function(*args)` is written with other operators,
    # which autograd follows. If it returns NotImplemented, the call goes on to the next layer.
    ROUTE = enum.auto()  # Sends the call to a faster operation of ours.
    REWRITE = enum.auto()  # Avoids a kernel or a gradient of torch_xla's that is wrong.
    # In place of autograd's kernel, as `function(kernel, *args)`.
    GRADIENT = enum.auto()

    # At functionalization, the last key at which a tensor knows its storage and its strides.
    ALIASES = enum.auto()  # `function(kernel, *args)`, which also sees other devices' wrappers.
    LAYOUT = enum.auto()

    # At XLA's key, where tensors are bare values. See Note [Views].
    PRECISION = enum.auto()
    KNOWN_VALUES = enum.auto()
    COMPLEX = enum.auto()
    SCALARS = enum.auto()
    PROMOTE = enum.auto()
    NUMBERS = enum.auto()
    CHECK = enum.auto()
    ASSERT = enum.auto()  # See Note [Checks].
    WIDEN = enum.auto()
    REPAIR = enum.auto()  # `function(kernel, *args)`, where `kernel` is the next layer.
    ACCELERATE = enum.auto()  # The same, to give some calls to a faster operation of ours.
    IMPLEMENT = enum.auto()  # `function(*args)` replaces torch_xla's kernel.

    # Views, allocations and reads. They come last at each key that they use.
    MEMORY = enum.auto()


ON_DEMAND = (Stage.USER_MODES, Stage.CUDA_COPIES)
# The dispatcher's keys that we use, in the order in which it calls them.
KEYS = ("AutocastXLA", "AutogradXLA", "Functionalize", "Python", "XLA", "Meta")
