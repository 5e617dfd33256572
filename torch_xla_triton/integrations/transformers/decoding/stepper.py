"""Turns the calls that transformers' loop makes of a model into steps at fixed shapes."""

import inspect
import itertools
from collections import deque
from typing import Any

import torch

from torch_xla_triton.integrations.transformers.decoding import (
    caches,
    encoder,
    padding,
    rope,
    steps,
    support,
)
from torch_xla_triton.integrations.transformers.decoding.choosing import Chooser
from torch_xla_triton.integrations.transformers.decoding.graphs import Refused, Steps
from torch_xla_triton.integrations.transformers.decoding.packing import (
    Packed,
    Unfit,
    pack,
    upload,
    upload_numbers,
)
from torch_xla_triton.integrations.transformers.decoding.steps import Inputs
from torch_xla_triton.integrations.transformers.decoding.survey import Survey
from torch_xla_triton.xla import xlac

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
# The cache starts with room for at most this many new tokens, since most texts end early.
_FIRST_ROOM = 1024


def _computed(value: Any) -> Packed:
    packed = value if isinstance(value, Packed) else pack(value)
    xlac.compute(packed.tensors)
    return packed


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first is second or (first.is_cpu and second.is_cpu and torch.equal(first, second))
    return first is second or (not support.is_data(first) and first == second)


class Stepper:
    """For one call of `generate`. Tokens, masks and positions come to it on the CPU.

    A method that raises Unfit has changed nothing, so the plain call can take over.
    """

    def __init__(self, model: Any, survey: Survey, new_tokens: int) -> None:
        self._model, self._survey, self._device = model, survey, model.device
        self._steps, self._names = Steps(model, survey), steps.Names.of(model)
        self._context = padding.context_of(model.config.get_text_config(decoder=True))
        self._takes_mask = self._names.mask in inspect.signature(model.forward).parameters
        # How many calls the loop may still make.
        self._calls_left = new_tokens
        # transformers' own cache, and what the loop holds instead while that is out of date.
        self.cache: Any = None
        self.shadow: Any = None
        self._own = self._rest = pack(None)
        self._batch = self.rows = self._length = self._slots = self._steady_length = 0
        self._attends = self._is_recurrent = False
        self._order: torch.Tensor | None = None
        # The padded arguments that come from an encoder, and their true length.
        self._from_encoder: Inputs = {}
        self._source_length: int | None = None
        # A step's arguments that stay the same: as the loop gives them, and padded.
        self._constants: Inputs | None = None
        self._mask: torch.Tensor | None = None
        self._fixed = pack(None)
        self._run: _Run | None = None

    def read_prompt(self, inputs: Inputs) -> torch.Tensor:
        """Pads the first call, and gives its logits."""
        model, names, name = self._model, self._names, steps.cache_name(inputs)
        if cause := caches.obstacle(cache := inputs.get(str(name))):
            raise Unfit(cause)
        inputs = inputs | {str(name): None}
        embeds, mask = inputs.get("inputs_embeds"), inputs.get(names.mask)
        if model.config.is_encoder_decoder:
            inputs, embeds = inputs | dict.fromkeys({"inputs_embeds"} & {*inputs}), None
        batch, length = (inputs[names.ids] if embeds is None else embeds).shape[:2]
        past, is_recurrent = caches.length_of(cache), caches.is_recurrent(cache)
        by_token = [
            n for n in (names.ids, names.positions, *TOKEN_TYPES) if inputs.get(n) is not None
        ]
        known = {*by_token, names.mask, "inputs_embeds"}
        if source_length := encoder.source_length(inputs):
            known |= {"encoder_outputs", "attention_mask"}
        # Such as images. There is no telling which of their rows belong to which prompt.
        extras = [v for n, v in inputs.items() if n not in known and support.is_data(v)]
        positions = inputs.get(names.positions)
        top = past + length if positions is None else int(positions.max()) + 1
        is_steady = top <= rope.steady_length(self._survey.ropes)
        if mask is None:
            mask = torch.ones(batch, past + length, dtype=torch.long, device="cpu")
        if (
            not self._survey.may_pad
            or caches.has_states(cache)
            or inputs.get("output_hidden_states")
            or not self._takes_mask
            or mask.shape != (batch, past + length)
            or any(inputs[each].shape[-1] != length for each in by_token)
            or any(length in getattr(each, "shape", ())[1:3] for each in extras)
            or (past and (extras or is_recurrent))
            or (self._survey.ropes and positions is None and (extras or not is_steady))
            or (is_recurrent and self._survey.has_input_bias)
        ):
            raise Unfit("padding could change its result")

        rows = batch if extras else padding.rows_for(batch)
        # A recurrent layer may unroll its prompt, and that of an encoder's decoder is a few tokens.
        smallest = 16 if is_recurrent else 4 if model.config.is_encoder_decoder else None
        width = padding.length_for(length, rows, self._context - past, smallest)
        slots = self._slots_for(past + length, rows)
        if slots < past + width:
            slots = padding.length_for(past + width, rows, self._context)
        # A recurrent layer's state must end at the last token, so there the padding comes first.
        shift = width - length if is_recurrent else 0
        for each in by_token:
            dim = -2 if each == names.positions else 0
            value = support.pad_token(model) if each == names.ids else 0
            tensor = padding.with_rows(inputs[each], batch, rows, dim)
            inputs[each] = padding.with_length(tensor, width, value, is_recurrent)
        if embeds is not None:
            embeds = upload(embeds, self._device)
            embeds = torch.nn.functional.pad(embeds, (0, 0, shift, 0)) if shift else embeds
            inputs["inputs_embeds"] = padding.with_sizes(embeds, (rows, width), self._device)
        inputs[names.mask] = padding.with_length(
            padding.with_rows(mask, batch, rows), slots if past else width, 0, is_recurrent
        )
        from_encoder = encoder.padded_for_decoder(model, inputs, rows) if source_length else {}
        inputs = {n: upload(value, self._device) for n, value in (inputs | from_encoder).items()}
        at = steps.Prompt(
            filled=upload_numbers(self._device, past) if past else None,
            last=None if is_recurrent else upload_numbers(self._device, length - 1),
            shift=upload_numbers(self._device, shift) if is_recurrent else None,
            width=width,
            ends_padded=not (is_recurrent or past) and bool(mask.all()),
        )
        args = list(map(_computed, (inputs, *caches.taken(cache, rows, slots), at)))
        # The code for images reads their sizes on the host, so recording it would be in vain.
        logits, own, rest = self._step(steps.read_prompt, args, is_steady and not extras)
        own_cache = own.unpack()
        if not (caches.attending(own_cache) or caches.has_states(own_cache)):
            raise Unfit("it leaves its cache empty")
        if is_recurrent and positions is None and caches.attending(own_cache):
            raise Unfit("padding could change its result")
        self._from_encoder, self._source_length = from_encoder, source_length
        own = _computed(caches.with_slots(own, slots))
        self._hold(cache, own, rest, (batch, rows), (past + length, slots))
        self._calls_left -= 1
        return logits.tensors[0]

    def _slots_for(self, length: int, rows: int) -> int:
        return padding.length_for(length + self._room(length), rows, self._context)

    def _room(self, length: int) -> int:
        """How many more slots to plan for. A criterion of the user's may outlast `max_length`."""
        most = max(_FIRST_ROOM, length)
        return min(self._calls_left, most) if self._calls_left > 0 else most

    def _hold(
        self, cache: Any, own: Packed, rest: Packed, rows: tuple[int, int], slots: tuple[int, int]
    ) -> None:
        """Each pair is the true size and the padded one."""
        self.cache, self._own, self._rest = cache, own, rest
        (self._batch, self.rows), (self._length, self._slots) = rows, slots
        self._attends = bool(caches.attending(own.unpack()))
        self._is_recurrent = caches.is_recurrent(cache)
        self._steady_length = rope.steady_length(self._survey.ropes)
        self.shadow = caches.joined(*(each.unpack(itertools.repeat(None)) for each in (own, rest)))
        self.shadow.get_seq_length = lambda *_, **__: self._length
        self.shadow.reorder_cache = self._reorder

    def _reorder(self, order: torch.Tensor) -> None:
        self._order = padding.with_rows(order.long(), self._batch, self.rows)

    def _step(self, step: Any, args: list[Packed], may_record: bool) -> tuple[Packed, ...]:
        if may_record:
            try:
                return self._steps.recorded(step, *args, consumed=args[1].tensors)
            except Refused as refusal:
                results = self._steps.traced(step, *args)
                if step is steps.read_token:
                    support.warn(self._model, str(refusal), compiles=False)
                return results
        return self._steps.traced(step, *args)

    def accept(self, inputs: Inputs) -> None:
        """Checks the arguments of a later call. `read_token` or `read_ahead` must follow."""
        names, name = self._names, str(steps.cache_name(inputs))
        token, mask, position = (inputs.get(each) for each in names)
        if token is None or token.shape[1:] != (1,) or getattr(position, "shape", [1])[-1] != 1:
            raise Unfit("it is not given one token in each step")
        if self.shadow is None:
            self._take(inputs.get(name), len(token))
        elif inputs.get(name) is not self.shadow:
            raise Unfit("it replaces its cache while it generates")
        if self._attends and self._length == self._slots:
            self._slots = self._slots_for(self._length, self.rows)
            self._own, self._constants = _computed(caches.with_slots(self._own, self._slots)), None

        mask = mask if self._attends else None
        if mask is not None and mask.shape != (self._batch, self._length + 1):
            raise Unfit("its attention mask differs in length from its cache")
        constants = {n: value for n, value in inputs.items() if n not in names} | {name: None}
        # transformers 5.17 hands some of these on whole.
        constants |= {n: inputs[n][..., -1:] for n in TOKEN_TYPES if inputs.get(n) is not None}
        if self._constants is None:
            self._fix(constants, mask)
        elif constants.keys() != self._constants.keys():
            raise Unfit("its arguments change from step to step")
        elif changed := [n for n, v in constants.items() if not _is_same(v, self._constants[n])]:
            raise Unfit(f"{changed[0]} changes from step to step")
        elif not _is_same(mask, None if self._mask is None else self._mask[:, : self._length + 1]):
            raise Unfit("its attention mask changes from step to step")
        self._token, self._position = token, position

    def _take(self, cache: Any, batch: int) -> None:
        """After a plain first call."""
        if cause := caches.obstacle(cache):
            raise Unfit(cause)
        if not (caches.attending(caches.own_part(cache)) or caches.has_states(cache)):
            raise Unfit("it leaves its cache empty")
        self._calls_left -= 1
        slots = self._slots_for(length := caches.length_of(cache), batch)
        own, rest = map(_computed, caches.taken(cache, batch, slots))
        self._hold(cache, own, rest, (batch, batch), (length, slots))

    def _fix(self, constants: Inputs, mask: torch.Tensor | None) -> None:
        fixed = constants | self._from_encoder
        for name in TOKEN_TYPES:
            if fixed.get(name) is not None:
                fixed[name] = padding.with_rows(fixed[name], self._batch, self.rows)
        self._mask = None if mask is None else padding.with_length(mask, self._slots, 1)
        if self._mask is not None:
            fixed[self._names.mask] = padding.with_rows(self._mask, self._batch, self.rows)
        elif self._attends and self._takes_mask:
            # Some models would otherwise make one from the cache's length, on the host.
            shape = self.rows, self._slots
            fixed[self._names.mask] = torch.ones(shape, dtype=torch.long, device="cpu")
        self._fixed = _computed({n: upload(fixed[n], self._device) for n in sorted(fixed)})
        self._constants = constants

    def _top(self) -> int:
        """The largest position in the accepted call."""
        return self._length if self._position is None else int(self._position.max())

    def _cursor(self) -> steps.Cursor:
        token, position = (
            each if each is None else padding.with_rows(each, self._batch, self.rows, -2)
            for each in (self._token, self._position)
        )
        token, position, order = (upload(t, self._device) for t in (token, position, self._order))
        return steps.Cursor(token, position, upload_numbers(self._device, self._length), order)

    def read_token(self) -> tuple[torch.Tensor, Inputs]:
        """The accepted call's logits, and its hidden states."""
        args = [self._fixed, self._own, self._rest, pack(self._cursor())]
        may_record = self._top() < self._steady_length
        logits, self._own, states = self._step(steps.read_token, args, may_record)
        self._order, self._run = None, None
        self._length, self._calls_left = self._length + 1, self._calls_left - 1
        return logits.tensors[0], states.unpack()

    def read_ahead(
        self, chooser: Chooser, text: torch.Tensor, pad: int | None
    ) -> torch.Tensor | None:
        """The token that follows `text`, or None if it has to come from `read_token`.

        The loop gives a finished row `pad`, but a run goes on with that row's own tokens.
        """
        # A recurrent state cannot be taken back.
        if self._is_recurrent or self._top() >= self._steady_length:
            return None
        if self._run is None or not self._run.expects(self._token, self._position, pad):
            limits = (limit - self._top() for limit in (self._context, self._steady_length))
            count = min(self._room(self._slots), self._slots - self._length)
            count = min([count, *(limit for limit in limits if limit > 0)])
            if text.shape[1] + count > self._slots + 1:
                return None
            at = self._cursor(), chooser.text(text, self.rows, self._slots)
            plan = pack((chooser.rules, upload_numbers(self._device, self._length + count)))
            self._run = _Run(self._launch, pack(at), plan, count)
        try:
            token = self._run.next_token(self._position)[: self._batch]
        except Refused:
            self._run = None
            return None
        self._length, self._calls_left = self._length + 1, self._calls_left - 1
        return token

    def _launch(self, at: Packed, plan: Packed) -> tuple[torch.Tensor, Packed]:
        args = self._fixed, self._own, self._rest, at, plan
        tokens, self._own, at = self._steps.recorded(
            steps.read_tokens, *args, consumed=self._own.tensors
        )
        return tokens.tensors[0], at

    def give_back(self) -> Any:
        """Brings transformers' own cache up to date, and returns it. No step may follow."""
        own = self._own.unpack()
        if self._order is not None:
            own = _computed(caches.reordered(own, upload(self._order, self._device))).unpack()
        sizes = self._batch, self._length, self._source_length
        caches.give_back(own, self._rest.unpack(), self.cache, *sizes)
        return self.cache

    def close(self) -> None:
        """Frees its tensors now, although the shadow and a run refer back to it."""
        vars(self).clear()


class _Run:
    """The next `count` tokens, which graphs compute ahead of the loop."""

    def __init__(self, launch: Any, at: Packed, plan: Packed, count: int) -> None:
        self._launch, self._at, self._plan = launch, at, plan
        self._unstarted = self._unread = count
        self._started: deque[torch.Tensor] = deque()
        self._ready: deque[torch.Tensor] = deque()

    def next_token(self, position: torch.Tensor | None) -> torch.Tensor:
        if not self._ready:
            # The next graph starts before this one's tokens are read, so that the GPU never waits.
            while self._unstarted > 0 and len(self._started) < 2:
                tokens, self._at = self._launch(self._at, self._plan)
                self._started.append(tokens)
                self._unstarted -= steps.RUN
            self._ready.extend(self._started.popleft().cpu().unbind(1))
        self._unread -= 1
        self._token = self._ready.popleft()
        self._position = None if position is None else position + 1
        return self._token

    def expects(self, token: torch.Tensor, position: torch.Tensor | None, pad: int | None) -> bool:
        """Whether it has another token, which follows from these inputs."""
        pairs = zip(token[:, 0].tolist(), self._token.tolist(), strict=False)
        return (
            self._unread > 0
            and _is_same(position, self._position)
            and all(given in (own, pad) for given, own in pairs)
        )
