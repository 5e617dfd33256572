"""`torch._assert_async` in the body of torch_xla's `scan`. See Note [Checks]."""

import functools
from typing import Any

from torch_xla_triton.patching import Function, patch
from torch_xla_triton.xla import checks


@patch("torch_xla.experimental.scan", "value_and_grad_partitioned")
def _ignore_dummies(trace_body: Function) -> Function:
    """scan first runs its body on dummies, of which an assertion need not hold."""
    return checks.apart()(trace_body)


@patch("torch_xla.experimental.scan", "_scan_impl_flat")
def _keep_in_the_body(scan: Function) -> Function:
    """An assertion would follow from the body's placeholders, and so fail the next sync."""

    def tied(body: Function, *args: Any) -> tuple[list[Any], list[Any]]:
        with checks.apart():
            carry, outputs = body(*args)
            results = checks.after(checks.assertions(), [*carry, *outputs])
        return results[: len(carry)], results[len(carry) :]

    return lambda body, *args, **kwargs: scan(functools.partial(tied, body), *args, **kwargs)
