"""What the interpreter cannot run, as far as that shows before a launch."""

import re
from typing import Any

from triton.runtime.jit import JITFunction

from torch_xla_triton.host import libdevice
from torch_xla_triton.host.arithmetic import HARMLESS_ASSEMBLY

_ASSEMBLY = re.compile(r'\btt\.elementwise_inline_asm "([^"]*)"')
_EXTERN = re.compile(r'\btt\.extern_elementwise .*?\bsymbol = "([^"]*)"')
_SCALED_DOT = re.compile(r"= tt\.dot_scaled ")


def unsupported_feature(compiled: Any) -> str | None:
    """Completes "the kernel ..." with the first thing that needs a GPU, if there is one."""
    function = getattr(compiled.src, "fn", None)
    if not isinstance(function, JITFunction):
        return "has no Python source"
    if function.is_gluon():
        return "is written in Gluon"
    if getattr(compiled.metadata, "ir_override", None):
        return "replaces its own IR (ir_override)"
    if getattr(compiled.metadata, "launch_cooperative_grid", False):
        return "asks for a cooperative launch"
    ttir = compiled.asm["ttir"]
    if any(not text.startswith(HARMLESS_ASSEMBLY) for text in _ASSEMBLY.findall(ttir)):
        return "uses inline assembly"
    for symbol in _EXTERN.findall(ttir):
        if libdevice.equivalent(symbol) is None:
            return f"calls the extern function {symbol}"
    if _SCALED_DOT.search(ttir):
        return "uses tl.dot_scaled"
    return None
