"""How a test can fail, and which failures count against us."""

import ast
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import pytest

# What a worker writes down about one test: its "test", "outcome" and "message".
Record = dict[str, Any]

WRONG_VALUE, MEMORY_BOUND, ERROR, CRASH = "wrong value", "memory bound", "error", "crash"
TIMEOUT, OUT_OF_MEMORY = "timeout", "out of memory"
# The other processes on the GPU can cause these.
CROWDED = (TIMEOUT, OUT_OF_MEMORY)
FAILURES = (WRONG_VALUE, MEMORY_BOUND, ERROR, CRASH, *CROWDED)


class ExpectedFailure(NamedTuple):
    # pytest's id, without parameters.
    test: str
    outcome: str
    # A regular expression that is found in the failure's message.
    message: str
    reason: str


def function_of(test: str) -> str:
    return test.partition("[")[0]


def kind_of_failure(failure: pytest.ExceptionInfo[BaseException]) -> str:
    if failure.errisinstance(AssertionError):
        return MEMORY_BOUND if _bounds_memory(failure) else WRONG_VALUE
    return OUT_OF_MEMORY if failure.typename == "OutOfMemoryError" else ERROR


def _bounds_memory(failure: pytest.ExceptionInfo[BaseException]) -> bool:
    """Whether the failed line is like `assert peak < limit`, where peak memory is read."""
    last = failure.traceback[-1]
    if "max_memory_allocated" not in last.frame.code.raw.co_names:
        return False
    match ast.parse(str(last.statement.deindent())).body:
        case [ast.Assert(test=ast.Compare(left=ast.Name(id=name), ops=[ast.Lt() | ast.LtE()]))]:
            return name.startswith("peak")
    return False


def expected_reason(record: Record, expected: Iterable[ExpectedFailure]) -> str | None:
    """A listed test is excused only for failing in the way that is listed."""
    for entry in expected:
        is_listed = (function_of(record["test"]), record["outcome"]) == (entry.test, entry.outcome)
        if is_listed and re.search(entry.message, record["message"]):
            return entry.reason
    return None


def fails_on_cuda_too(on_xla: Record, on_cuda: Record | None) -> bool:
    """A lack of time or memory on CUDA tensors excuses only the same lack on XLA tensors."""
    if on_cuda is None:
        return False
    if on_cuda["outcome"] in (MEMORY_BOUND, *CROWDED):
        return on_cuda["outcome"] == on_xla["outcome"]
    return on_cuda["outcome"] in (*FAILURES, "skipped")
