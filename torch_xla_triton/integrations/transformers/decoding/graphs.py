"""Runs a model's steps as recordings, which are kept while it lives. See Note [Recordings]."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_xla_triton.integrations.transformers.decoding.choosing import InGraph
from torch_xla_triton.steps.driver import Driver, Entry, Session, Tensors
from torch_xla_triton.xla import graphs, xlac

_MAX_RECORDINGS = 64
_drivers: weakref.WeakKeyDictionary[Any, Driver] = weakref.WeakKeyDictionary()


class RecordedSteps:
    """For one call of `generate`, during which only the steps themselves may change the model."""

    def __init__(self, model: Any, choose: InGraph | None) -> None:
        self._model, self._choose = model, choose
        self._driver = _drivers.setdefault(model, Driver(_MAX_RECORDINGS))
        self._session = Session(self._driver, {"model": model})

    def version_of(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Stands for `step(model, choose, *args)`. All its calls must have the same shapes."""
        key: Hashable = None

        def run(*args: Any, consumed: Sequence[torch.Tensor] = ()) -> Any:
            """The buffers of `consumed`, which are among `args`, are reused for the results."""
            nonlocal key
            given = [leaf for leaf in tree_leaves(args) if leaf is not None]
            key = key or (step, self._choose and self._choose.key, *(t.shape for t in given))
            if (result := self._session.rerun(key, given)) is not NotImplemented:
                return result
            entry = self._record(lambda: step(self._model, self._choose, *args), given, consumed)
            self._driver.keep((key, self._session.facts), entry)
            return self._session.run(key, entry, given)

        return run

    def _record(self, step: Callable[[], Any], given: Tensors, consumed: Tensors) -> Entry:
        refusal = f"decode: a step of {type(self._model).__name__} cannot be a graph, because"
        xlac.compute([*self._model.parameters(), *self._model.buffers()])
        try:
            # A model may set something up in its first call, so it gets a second try.
            for _ in range(2):
                with self._session.trace(step, given) as trace:
                    if not (trace.obstacle or trace.recorder.has_effects()):
                        return trace.compile(consumed, keeps_aliases=False)
                    trace.undo()
        except Exception as error:
            if graphs.REFUSED_EXECUTION not in str(error):
                raise
            raise NotImplementedError(f"{refusal} it reads a tensor on the host.") from error
        raise NotImplementedError(f"{refusal} {trace.obstacle or 'it changes one of its tensors'}.")
