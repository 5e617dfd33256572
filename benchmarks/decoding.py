"""Plain `generate` on both sides. One peer on CUDA also has a static cache, and so CUDA graphs."""

import copy
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.devices import open_device, relative_error, seconds
from benchmarks.workloads import DECODING, Batch, Workload

NEW_TOKENS = 64
# How far the chosen tokens' logits may be from the best ones, as a share of those.
_TOLERANCE = 2e-2


class Writer:
    """Greedily writes `count` tokens after each prompt."""

    def __init__(self, workload: Workload, device: str, count: int, is_static: bool) -> None:
        model = workload.build().eval()
        if model.config.is_encoder_decoder:
            # With tied random weights it would repeat its first token, whatever its cache held.
            head = model.get_output_embeddings()
            head.weight = torch.nn.Parameter(torch.randn_like(head.weight) * head.weight.std())
        self._reference = copy.deepcopy(model)
        self.model, self._device, self._count = model.to(device), device, count
        self._options: dict[str, Any] = {"max_new_tokens": count, "min_new_tokens": count}
        if is_static:
            # transformers then compiles the step.
            self._options["cache_implementation"] = "static"

    def write(self, prompt: Batch) -> torch.Tensor:
        inputs = {name: tensor.to(self._device) for name, tensor in prompt.items()}
        tokens = self.model.generate(**inputs, pad_token_id=0, **self._options)
        return tokens.cpu()[:, -self._count :]

    @torch.no_grad()
    def error(self, prompt: Batch, tokens: torch.Tensor) -> float:
        """That of the last row's tokens, as a share of its bound.

        Random weights have near ties, so tokens differ by rounding. So a copy of the model reads
        the text on the CPU, in float32 and with no cache. Each token must be about the best.
        """
        model, tokens = self._reference.float(), tokens[-1:]
        prompt = {
            name: t[-1:].float() if t.is_floating_point() else t[-1:] for name, t in prompt.items()
        }
        if model.config.is_encoder_decoder:
            start = torch.tensor([[model.generation_config.decoder_start_token_id]])
            output = model(**prompt, decoder_input_ids=torch.cat([start, tokens], 1))
        else:
            output = model(torch.cat([prompt["input_ids"], tokens], 1))
        logits = output.logits[0, -self._count - 1 : -1]
        logits[:, model.generation_config.eos_token_id] = -torch.inf  # As `min_new_tokens` does.
        return relative_error(logits.gather(1, tokens.T), logits.amax(1, keepdim=True)) / _TOLERANCE


def run(variant: str, scratch: Path) -> Iterator[dict[str, Any]]:
    name, way = variant.split("/")
    device = open_device("xla" if way == "xla" else "cuda")
    writer = Writer(DECODING[name], device.name, NEW_TOKENS, is_static=way == "static")
    [prompt] = DECODING[name].batches(writer.model.config, 1)
    start = time.time()
    writer.write(prompt)
    first_call = start, time.time()
    writer.write(prompt)
    tokens = writer.write(prompt)
    device.finish()
    error = writer.error(prompt, tokens)
    yield {}
    median = statistics.median(seconds(lambda: writer.write(prompt)) for _ in range(5))
    yield {
        "token_ms": median / NEW_TOKENS * 1e3,
        "first_call_span": first_call,
        "token_error": error,
    }
