"""Shows what `init()` changes in other libraries."""

import textwrap

from torch_xla_triton import patching
from torch_xla_triton.api.start import import_declarations


def print_patches() -> None:
    """Prints the target, file and cause of each change to another library, apart from operators.

    It works before and after `init()`. Of several patches of one attribute, the outermost is first.

    Example:
        To see whether `Module._apply` is patched, and why::

            python -c "import torch_xla_triton as t; t.print_patches()" | grep -A2 Module._apply
    """
    import_declarations()
    for target, origin in patching.declared():
        print(f"{target}  ({origin})")
        print(textwrap.fill(origin.cause, 100, initial_indent="    ", subsequent_indent="    "))
