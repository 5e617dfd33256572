"""transformers' masks and attention, for padded inputs and with no reads on the host."""

import contextlib
import functools
import threading
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch.nn.functional as F

from torch_xla_triton.integrations.transformers.decoding.packing import Unfit
from torch_xla_triton.patching import Function
from torch_xla_triton.xla.locking import exclusive


class Masks:
    """For one call of a model. With `ends_padded`, its prompt has padding only at its end."""

    def __init__(self, ends_padded: bool = False) -> None:
        self._ends_padded = ends_padded
        # A layer with slots sets this when it is asked for the size of the next mask.
        self.window: int | None = None
        self.has_covered_slots = False
        self._causal_length: int | None = None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        from transformers import masking_utils
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as attentions

        masks, is_tracing = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, masking_utils.is_tracing
        with exclusive, contextlib.ExitStack() as stack:
            for name in list(masks):
                build = functools.partial(self._build, name, masks[name])
                stack.enter_context(_replaced(masks, name, build))
            attend = functools.partial(self._attend, attentions["sdpa"])
            stack.enter_context(_replaced(attentions, "sdpa", attend))

            def must_not_read(mask: Any = None) -> bool:
                return mask is not None or is_tracing()

            # transformers looks for padding in a mask unless it is being traced.
            stack.enter_context(_replaced(vars(masking_utils), "is_tracing", must_not_read))
            yield

    def _build(self, name: str, build: Function, *args: Any, **options: Any) -> Any:
        from transformers.masking_utils import and_masks

        window, self.window = self.window, None
        if window is not None:
            self.has_covered_slots, options["allow_is_causal_skip"] = True, False
            if window < options["kv_length"]:
                # transformers' cache would have dropped these keys. Some models rely on that.
                first = options["q_offset"] - window + 1
                options["mask_function"] = and_masks(
                    options["mask_function"], lambda batch, head, query, key: key >= first
                )
        elif self._ends_padded and name == "sdpa" and options.get("allow_is_causal_skip"):
            # Causality alone hides that padding, and its kernels are faster without a mask.
            self._causal_length, options["attention_mask"] = options["q_length"], None
        return build(*args, **options)

    def _attend(self, attend: Function, module: Any, *tensors: Any, **options: Any) -> Any:
        query, key, value, *rest = tensors
        mask, is_causal = (
            rest[0] if rest else options.get("attention_mask"),
            options.get("is_causal"),
        )
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if not is_causal and query.shape[2] == key.shape[2] == self._causal_length:
            raise Unfit("its prompt would attend to padding")
        has_extras = any(options.get(name) is not None for name in ("position_bias", "softcap"))
        if mask is None or has_extras or len(rest) > 1:
            return attend(module, *tensors, **options)
        # Given a mask, transformers would copy the keys for each head that shares them.
        dropout, scale = options.get("dropout", 0.0), options.get("scaling")
        output = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous(), None


@contextlib.contextmanager
def _replaced(table: MutableMapping[str, Any], name: str, function: Function) -> Iterator[None]:
    """For this thread only."""
    original, thread = table[name], threading.get_ident()
    was_own = name in getattr(table, "_local_mapping", table)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (function if threading.get_ident() == thread else original)(*args, **kwargs)

    table[name] = choose
    try:
        yield
    finally:
        # An entry that is left in an interface would hide what is registered later.
        if was_own:
            table[name] = original
        else:
            del table[name]
