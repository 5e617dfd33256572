"""`decode`: the loop that transformers' `generate` hands its prepared inputs to."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import torch_xla

from torch_xla_triton.integrations.transformers.decoding import choosing, steps
from torch_xla_triton.integrations.transformers.decoding.graphs import RecordedSteps
from torch_xla_triton.xla import graphs, xlac

_KNOWN_ARGUMENTS = ("attention_mask", "position_ids", "past_key_values", "use_cache")
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")


def decode(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Greedy decoding and sampling on XLA, for `generate(custom_generate=...)` of transformers.

    It compiles one graph for the prompt and one for all new tokens, over a static cache whose
    length is rounded up. It takes decoder-only models, padded batches, logits processors, stopping
    criteria and streamers. A processor or criterion of your own is given CPU tensors. Anything
    else, such as beam search, raises NotImplementedError. A model that is not on XLA decodes as it
    always does.

    Example:
        After `init()` and `model.to("xla")`::

            inputs = tokenizer(prompts, padding=True, return_tensors="pt").to("xla")
            model.generate(**inputs, max_new_tokens=64, custom_generate=torch_xla_triton.decode)
    """
    from transformers.generation import GenerateDecoderOnlyOutput

    config = generation_config
    if reason := _obstacle(model, config, model_kwargs):
        raise NotImplementedError(f"torch_xla_triton.decode does not take {reason}.")
    sequences = input_ids.cpu()
    criteria = type(stopping_criteria)(map(choosing.with_tensors_on_the_cpu, stopping_criteria))
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad = int(config._pad_token_tensor.cpu()) if pads else None
    kept: dict[str, tuple[torch.Tensor, ...]] = {
        name: ()
        for name in ("scores", "logits")
        if config.return_dict_in_generate and getattr(config, f"output_{name}")
    }
    in_graph = not kept and choosing.fit_the_graph(logits_processor)
    choose = (
        choosing.InGraph(logits_processor, config.do_sample, sequences.shape[1])
        if in_graph
        else None
    )
    processors = [] if in_graph else list(map(choosing.with_tensors_on_the_cpu, logits_processor))

    def last_tokens() -> torch.Tensor:
        return sequences[:, -1:]

    is_finished = torch.zeros(len(sequences), dtype=torch.bool, device="cpu")
    with graphs.default_device(model.device):
        for output in _outputs(model, choose, sequences, config, model_kwargs, last_tokens):
            tokens = output
            if not in_graph:
                scores = output.clone()
                for processor in processors:
                    scores = processor(sequences, scores)
                new = {"scores": scores, "logits": output}
                kept = {name: (*earlier, new[name]) for name, earlier in kept.items()}
                tokens = choosing.choose_on_the_cpu(scores, config.do_sample)
            if pad is not None:
                tokens = tokens.masked_fill(is_finished[:, None], pad)
            sequences = torch.cat([sequences, tokens], 1)
            if streamer is not None:
                streamer.put(tokens[:, 0])
            is_finished |= criteria(sequences, kept.get("scores"))
            if is_finished.all():
                break
    if streamer is not None:
        streamer.end()

    device = input_ids.device
    if not config.return_dict_in_generate:
        return sequences.to(device)
    extras = {name: tuple(tensor.to(device) for tensor in kept[name]) for name in kept}
    return GenerateDecoderOnlyOutput(sequences=sequences.to(device), **extras)


def _obstacle(model: Any, config: Any, arguments: dict[str, Any]) -> str | None:
    name, text = type(model).__name__, model.config.get_text_config(decoder=True)
    layers = [
        kind for kind in getattr(text, "layer_types", ()) or () if kind not in _ATTENTION_LAYERS
    ]
    given = [key for key, value in arguments.items() if value is not None]
    unknown = [key for key in given if key not in (*_KNOWN_ARGUMENTS, "logits_to_keep")]
    mode, positions = config.get_generation_mode().value, arguments.get("position_ids")
    obstacles = {
        f"{mode.replace('_', ' ')} (num_beams={config.num_beams})"
        if "beam" in mode
        else mode.replace("_", " "): mode not in ("greedy_search", "sample"),
        f"{name}, an encoder-decoder model": model.config.is_encoder_decoder,
        f"{name}, whose layers keep a state other than keys and values": layers
        or model._is_stateful
        or not model._supports_default_dynamic_cache(),
        ", ".join(unknown): unknown,
        "past_key_values": hasattr(arguments.get("past_key_values"), "_is_user_defined"),
        "position_ids of more than two dimensions": positions is not None and positions.dim() > 2,
        'cache_implementation="quantized"': config.cache_implementation == "quantized",
        "guidance_scale": config.guidance_scale not in (None, 1),
        "output_attentions": config.output_attentions,
        "output_hidden_states": config.output_hidden_states,
        "SPMD": torch_xla.runtime.is_spmd(),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _outputs(
    model: Any,
    choose: choosing.InGraph | None,
    prompt: torch.Tensor,
    config: Any,
    arguments: dict[str, Any],
    last_tokens: Callable[[], torch.Tensor],
) -> Iterator[torch.Tensor]:
    """Yields each step's tokens, on the CPU.

    Without `choose` it yields the logits instead, and gets the caller's choice from `last_tokens`.
    """
    device, (batch, length) = model.device, prompt.shape
    slots = steps.bucket(config.max_length)
    mask, positions = (arguments.get(name) for name in ("attention_mask", "position_ids"))
    mask = torch.ones_like(prompt) if mask is None else mask.cpu()
    positions = torch.arange(length, device="cpu")[None] if positions is None else positions.cpu()
    is_padded = not mask.all()
    history, mask, positions, count = (
        xlac.upload(tensor.contiguous(), device)
        for tensor in (
            torch.cat([prompt, prompt[:, :1].expand(batch, slots - length)], 1),
            F.pad(mask, (0, slots - length), value=1),
            F.pad(positions.expand(batch, length), (0, steps.bucket(length) - length)),
            torch.tensor([length], device="cpu"),
        )
    )
    recorded = RecordedSteps(model, choose)
    read_prompt = recorded.version_of(steps.read_prompt)
    read_more = recorded.version_of(steps.read_token if choose is None else steps.read_tokens)

    logits, state = read_prompt(history, mask if is_padded else None, positions, count)
    remaining = config.max_length - length - 1
    if choose is None:
        for _ in range(remaining):
            yield logits.cpu()
            state = state._replace(token=xlac.upload(last_tokens().contiguous(), device))
            logits, state = read_more(state, mask, consumed=state.cache)
        yield logits.cpu()
        return
    tokens = state.token
    for _ in range(0, remaining, steps.RUN):
        # The next run starts before this one's tokens are read, so that the GPU never waits.
        ready, (tokens, state) = tokens, read_more(state, mask, consumed=state.cache)
        yield from ready.cpu().split(1, 1)
    yield from tokens.cpu().split(1, 1)[: remaining % steps.RUN or None]
