"""Runs a model's steps as recordings, which are kept while it lives. See Note [Recordings]."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch_xla
from torch._dynamo.convert_frame import compile_lock
from torch_xla.debug import metrics

from torch_xla_triton.integrations.transformers.decoding import rope
from torch_xla_triton.integrations.transformers.decoding.packing import Packed, Unfit, pack
from torch_xla_triton.integrations.transformers.decoding.survey import Survey
from torch_xla_triton.steps.driver import Driver, Session, Tensors
from torch_xla_triton.xla import graphs, xlac

# It takes the model and the unpacked arguments, and each of its results is packed.
Step = Callable[..., Sequence[Any]]

_MAX_RECORDINGS = 64
_READS = "it reads a tensor on the host"


class Refused(Exception):
    """A step cannot be a recording. The message is a clause that says why."""


class _ModelsDriver(Driver):
    def __init__(self) -> None:
        super().__init__(_MAX_RECORDINGS)
        self.ignored: set[Any] = set()
        # By a step's key and the state's facts, why it cannot be recorded.
        self.refusals: dict[Hashable, str] = {}

    def skipped(self) -> set[Any]:
        return self.ignored


class _PureSession(Session):
    def compute(self, tensors: Tensors) -> None:
        """A sync would also compile what `generate` has prepared at true sizes, and never uses."""
        xlac.compute(tensors)


_drivers: weakref.WeakKeyDictionary[Any, _ModelsDriver] = weakref.WeakKeyDictionary()


def _reads() -> tuple[Any, ...]:
    """Changes when a tensor that is already computed, such as a weight, is read."""
    transfers = metrics.metric_data("TransferFromDeviceTime")
    return transfers and transfers[0], metrics.counter_value("aten::_local_scalar_dense")


class Steps:
    """For one call of `generate`, during which only the steps themselves may change the model."""

    def __init__(self, model: Any, survey: Survey) -> None:
        self._model, self._survey = model, survey
        self._driver = _drivers.setdefault(model, _ModelsDriver())
        self._driver.ignored = survey.ignored
        self._session: Session | None = None
        # Why no step may be recorded, and why single ones may not.
        self._cause = survey.watcher
        self._refused: dict[Step, str] = {}
        self._has_worked: set[Step] = set()

    def traced(self, step: Step, *args: Packed) -> tuple[Packed, ...]:
        """Runs the step's Python, and then its graph."""
        self._session = None
        results = self._call(step, args)
        torch_xla.sync(reset_scope=False)
        return results

    def recorded(self, step: Step, *args: Packed, consumed: Tensors = ()) -> tuple[Packed, ...]:
        """The buffers of `consumed` are reused for the results. If it raises, nothing has run."""
        if cause := self._cause or self._refused.get(step):
            raise Refused(cause)
        if self._session is None:
            self._session = _PureSession(self._driver, {"model": self._model})
        key = step, *(each.layout for each in args)
        given = [tensor for each in args for tensor in each.tensors]
        if (results := self._session.rerun(key, given)) is not NotImplemented:
            return results
        refusals, state = self._driver.refusals, (key, self._session.facts)
        try:
            if state in refusals:
                raise Refused(refusals[state])
            return self._record(self._session, key, step, args, given, consumed)
        except Refused as refusal:
            if len(refusals) >= _MAX_RECORDINGS:
                refusals.clear()
            refusals[state] = self._refused[step] = str(refusal)
            raise

    def _call(self, step: Step, args: Sequence[Packed]) -> tuple[Packed, ...]:
        # Copies are pending, so reading one raises while it is being recorded.
        values = [each.unpack(tensor.clone() for tensor in each.tensors) for each in args]
        try:
            # The step is one graph already, so a compiled `forward` would gain nothing.
            with compile_lock, torch.compiler.set_stance("force_eager"):
                results = tuple(map(pack, step(self._model, *values)))
        except Unfit:
            raise
        except Exception as error:
            if not xlac.may_execute() and any(
                text in str(error) for text in (graphs.REFUSED_EXECUTION, graphs.NO_VALUE)
            ):
                raise Refused(_READS) from None
            if step in self._has_worked:
                raise
            # If the fault is not in the fixed shapes, the plain call raises it again.
            raise Unfit(f"at fixed shapes it raises {type(error).__name__}: {error}") from None
        self._has_worked.add(step)
        return results

    def _record(
        self,
        session: Session,
        key: Hashable,
        step: Step,
        args: Sequence[Packed],
        given: Tensors,
        consumed: Tensors,
    ) -> tuple[Packed, ...]:
        def call() -> tuple[Packed, ...]:
            reads, random_state = _reads(), torch.get_rng_state()
            with rope.held_steady(self._survey.ropes):
                results = self._call(step, args)
            if _reads() != reads:
                raise Refused(_READS)
            if not torch.equal(torch.get_rng_state(), random_state):
                raise Refused("it draws random numbers on the host")
            return results

        xlac.compute([*self._model.parameters(), *self._model.buffers()])
        # A model may set something up in its first call, so it gets a second try.
        for _ in range(2):
            with session.trace(call, given) as trace:
                cause = trace.obstacle
                if cause is None and trace.recorder.has_effects():
                    cause = "it changes one of its tensors"
                if cause is None:
                    entry = trace.compile(consumed, keeps_aliases=False)
                    self._driver.keep((key, session.facts), entry)
                    return session.run(key, entry, given)
                if self._survey.has_users_code and not getattr(step, "is_a_loop", False):
                    # What the user's code has changed cannot be undone, so this call has to count.
                    self._cause = cause
                    return trace.run_unrecorded()
                trace.undo()
        raise Refused(cause)
