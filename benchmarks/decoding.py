"""`generate`: with `decode` on XLA, and with a static cache and CUDA graphs on CUDA."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.devices import check, open_device, seconds
from benchmarks.workloads import DECODING

NEW_TOKENS = 64


def run(variant: str, scratch: Path) -> Iterator[dict[str, Any]]:
    device_name, batch_size = variant.split("/")
    device = open_device(device_name)
    model = DECODING.build().eval().to(device_name)
    [batch] = DECODING._replace(batch_size=int(batch_size)).batches(model.config, 1)
    prompt = batch["input_ids"].to(device_name)
    options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    if device_name == "xla":
        import torch_xla_triton

        options["custom_generate"] = torch_xla_triton.decode
    else:
        # transformers then compiles the step, with CUDA graphs.
        options["cache_implementation"] = "static"

    def generate() -> torch.Tensor:
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, pad_token_id=0, **options).cpu()

    start = time.time()
    generate()
    first_call = start, time.time()
    generate()
    # Random weights have near ties, so tokens differ by rounding. Each must be as good as the best.
    tokens = generate()[:1].to(device_name)
    with torch.no_grad():
        logits = model(tokens).logits[0, -NEW_TOKENS - 1 : -1].float().cpu()
    chosen = logits.gather(1, tokens.cpu()[0, -NEW_TOKENS:, None])
    check("the generated text", chosen, logits.amax(1, keepdim=True), 2e-2)
    device.finish()
    yield {}
    median = statistics.median(seconds(generate) for _ in range(5))
    yield {"token_ms": median / NEW_TOKENS * 1e3, "first_call_span": first_call}
