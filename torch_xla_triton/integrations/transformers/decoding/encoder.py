"""The encoder of an encoder-decoder model, at a bucket's sizes."""

import contextlib
from typing import Any

import torch

from torch_xla_triton.integrations.transformers.decoding import graphs, masks, padding, support
from torch_xla_triton.integrations.transformers.decoding.packing import Unfit, pack, read, upload
from torch_xla_triton.integrations.transformers.decoding.survey import Survey
from torch_xla_triton.xla import xlac

_MASK, _STATES = "attention_mask", "last_hidden_state"


def _width(model: Any, length: int, rows: int) -> int | None:
    """None unless the encoder reads text. Others may mix their input's padding into the rest."""
    encoder = model.get_encoder()
    if (
        getattr(encoder, "main_input_name", None) != "input_ids"
        or model.main_input_name != "input_ids"
    ):
        return None
    config = getattr(encoder, "config", model.config)
    return padding.length_for(length, rows, padding.context_of(config))


def _mask(mask: Any, batch: int, length: int, rows: int, width: int | None) -> torch.Tensor | None:
    """On the CPU."""
    if mask is None:
        if width is None:
            return None
        mask = torch.ones(batch, length, dtype=torch.long, device="cpu")
    mask = padding.with_rows(read(mask), batch, rows)
    if width is not None and mask.shape[1:] != (length,):
        raise Unfit("its attention mask differs in length from its input")
    return mask if width is None else padding.with_length(mask, width)


def _encode(model: Any, inputs: dict[str, Any]) -> tuple[Any]:
    with masks.Masks().applied():
        return (model.get_encoder()(**inputs),)


def with_padded_encoder(model: Any, survey: Survey) -> Any:
    """The model, for transformers' method that calls the encoder."""
    encoder = model.get_encoder()

    def call(**inputs: Any) -> Any:
        with contextlib.suppress(Unfit):
            return _encode_padded(model, survey, inputs)
        return encoder(**inputs)

    stand_in = support.Disguised(encoder, _call=call)
    return support.Disguised(model, get_encoder=lambda: stand_in)


def _encode_padded(model: Any, survey: Survey, inputs: dict[str, Any]) -> Any:
    # Seq2SeqTrainer passes its labels, which reach the encoder's `**kwargs` and go unused.
    inputs = {name: value for name, value in inputs.items() if name != "labels"}
    given = {name: value for name, value in inputs.items() if support.is_data(value)}
    mask, device = given.pop(_MASK, None), model.device
    wants_more = inputs.get("output_attentions") or inputs.get("output_hidden_states")
    if wants_more or len(given) != 1 or not all(map(torch.is_tensor, given.values())):
        raise Unfit("its encoder has other inputs or outputs")
    [(name, source)] = given.items()
    batch, length = source.shape[:2]
    rows = padding.rows_for(batch)
    width = _width(model, length, rows)
    if source.is_floating_point():
        source = padding.with_sizes(source, (rows, width or length), device)
    else:
        source = padding.with_rows(read(source), batch, rows)
        source = padding.with_length(source, width or length, support.pad_token(model))
    padded = inputs | {name: upload(source, device)}
    if (mask := _mask(mask, batch, length, rows, width)) is not None:
        padded[_MASK] = upload(mask, device)

    steps, packed = graphs.Steps(model, survey), pack(padded)
    xlac.compute(packed.tensors)
    try:
        [result] = steps.recorded(_encode, packed)
    except graphs.Refused:
        [result] = steps.traced(_encode, packed)
    outputs = result.unpack()
    if list(outputs) != [_STATES] or (width and outputs[_STATES].shape[1] != width):
        raise Unfit("its encoder has other outputs")
    outputs[_STATES] = padding.trimmed(outputs[_STATES], (batch, length) if width else (batch,))
    return outputs


def padded_for_decoder(model: Any, inputs: dict[str, Any], rows: int) -> dict[str, Any]:
    """The decoder's two arguments that come from the encoder."""
    outputs = inputs["encoder_outputs"]
    batch, length = outputs[_STATES].shape[:2]
    width = _width(model, length, rows)
    states = padding.with_sizes(outputs[_STATES], (rows, width or length), model.device)
    padded = {"encoder_outputs": type(outputs)(**{_STATES: states})}
    if (mask := _mask(inputs.get(_MASK), batch, length, rows, width)) is not None:
        padded[_MASK] = upload(mask, model.device)
    return padded


def source_length(inputs: dict[str, Any]) -> int | None:
    """None unless the encoder's outputs are its last states alone."""
    outputs = inputs.get("encoder_outputs")
    is_plain = isinstance(outputs, dict) and list(outputs) == [_STATES]
    return outputs[_STATES].shape[1] if is_plain else None  # type: ignore[index]
