"""Runs a program on the CPU and on XLA, compares the two, and shrinks a program that fails."""

import gc
import itertools
import threading
import traceback
from typing import NamedTuple

import torch

from whole_programs import vocabulary

# Of the largest value in a tensor. Nearly all values are exact, but a model's are not.
TOLERANCE = 1e-3
# Dynamo 2.9 cannot guard some views with dynamic sizes, on any device.
DYNAMOS_OWN = "(could be from"


class Line(NamedTuple):
    source: str
    # Neighbouring lines of threads 1 and 2 run at the same time. 0 is the main thread.
    thread: int = 0


class Failure(NamedTuple):
    # The index of the line that raised, if one did.
    position: int | None
    message: str

    def __str__(self):
        return self.message

    @property
    def kind(self):
        """What must stay the same while a program shrinks."""
        return self.message.split()[:2]


def listing(program):
    return "\n".join(source + f"  # thread {thread}" * bool(thread) for source, thread in program)


class Run:
    """A program's variables, and what it has passed to `see`."""

    def __init__(self, device):
        self.given = vocabulary.names(device)
        self.variables = dict(self.given)
        self.seen, self.failures = {}, []
        self.variables["see"] = self.given["see"] = self.seen.__setitem__

    def execute(self, source, position=None):
        """Whether it ran to its end."""
        try:
            exec(compile(source, f"<{source!r}>", "exec"), self.variables)
        except Exception as error:
            self.note(error, position, source)
            return False
        return True

    def note(self, error, position, source):
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__}: {str(error)[:600]}\n"
        message += f"# in `{source}`, at {place.filename}:{place.lineno}"
        self.failures.append(Failure(position, message))

    def execute_all(self, program):
        def take(lines):
            all(not self.failures and self.execute(line.source, i) for i, line in lines)

        for is_main, group in itertools.groupby(enumerate(program), lambda p: not p[1].thread):
            lines = list(group)
            if is_main:
                take(lines)
                continue
            shares = ([pair for pair in lines if pair[1].thread == thread] for thread in (1, 2))
            threads = [threading.Thread(target=take, args=(share,)) for share in shares]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def own(self):
        """Each variable that the program has made."""
        variables = sorted(self.variables.items())
        return {name: v for name, v in variables if name not in self.given and name[0] != "_"}

    def live_tensors(self):
        return dict(pair for name, value in self.own().items() for pair in _tensors(name, value))


def is_leaf(tensor):
    try:
        return tensor.is_leaf
    except RuntimeError:  # Autograd refuses some views once their base has been written.
        return False


def _tensors(name, value):
    if isinstance(value, torch.nn.Module):
        value = value.state_dict(keep_vars=True)
    if isinstance(value, torch.optim.Optimizer):
        value = value.state_dict()["state"]
    if isinstance(value, torch.Tensor):
        yield name, value
        if is_leaf(value) and value.grad is not None:
            yield f"{name}.grad", value.grad
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(f"{name}[{key!r}]", item)


def outcome(program, device):
    """The first failure, or all that the program has read and every tensor that it leaves."""
    run = Run(device)
    run.execute_all(program)
    try:
        if run.failures:
            return run.failures[0]
        results, first_alias = {f"read {key}": value for key, value in run.seen.items()}, {}
        for name, tensor in run.live_tensors().items():
            try:
                results[f"value of {name}"] = tensor.detach().cpu()
            except Exception as error:
                run.note(error, None, f"{name}.cpu()")
                return run.failures[0]
            results[f"requires_grad of {name}"] = tensor.requires_grad
            results[f"memory of {name}"] = first_alias.setdefault(tensor.untyped_storage(), name)
        return results
    finally:
        run.variables.clear()


def _agree(actual, expected):
    if type(actual) is not type(expected) or isinstance(expected, str):
        return type(actual) is type(expected) and actual == expected
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(actual, expected)
    share = max(TOLERANCE, torch.finfo(expected.dtype).eps)
    return torch.allclose(actual, expected, 0, share * max(1, expected.abs().max().item()))


def check(program):
    """None if XLA agrees with the CPU."""
    expected, actual = outcome(program, "cpu"), outcome(program, "xla")
    assert not isinstance(expected, Failure), expected
    if isinstance(actual, Failure):
        gc.collect()  # A lost tensor would fail the next program too.
        return None if DYNAMOS_OWN in actual.message else actual
    for name in sorted(expected.keys() | actual.keys()):
        if not _agree(actual.get(name), expected.get(name)):
            return Failure(None, f"Wrong {name}: {actual.get(name)}, not {expected.get(name)}")
    return None


def without_invalid_lines(program):
    """Drops those that raise on the CPU, such as the users of a line that was dropped."""
    program = list(program)
    while isinstance(failure := outcome(program, "cpu"), Failure):
        del program[failure.position]
    return program


def shrink(program, failure, check=check):
    """Drops runs of lines, and then single lines, for as long as it fails in the same way."""
    length = len(program)
    while length:
        before = len(program)
        for end in range(len(program), 0, -length):
            shorter = without_invalid_lines(program[: max(end - length, 0)] + program[end:])
            again = len(shorter) < len(program) and check(shorter)
            if again and again.kind == failure.kind:
                program, failure = shorter, again
        if length > 1 or len(program) == before:
            length //= 2
    return program, failure
