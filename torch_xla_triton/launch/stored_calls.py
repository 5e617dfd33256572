"""A custom call as text, from which another process can make the call again.

Note [Stored calls]

This is what an exported program holds for each launch, so every later release must read it. It is
JSON. `format` is its version, and `body` is more JSON, compressed, whose SHA-256 is `checksum`:

- `call` is the `CustomCall`. Its attributes hold the records of csrc/ffi/parameters.h.
- `kernel` is null for a handler of the user's own. Otherwise it has the cubin and how to launch it,
  for the GPU, and the source as kernel/sources.py writes it, for the host back end.

If the meaning of any of that changes, raise `FORMAT`, convert the old format in `_read`, and add a
file beside test/compile/export/exported_format_1.pt2.
"""

import base64
import functools
import hashlib
import json
import re
import zlib
from typing import Any

from triton.backends.compiler import GPUTarget

from torch_xla_triton.kernel import sources
from torch_xla_triton.kernel.compiled import Binary, Kernel
from torch_xla_triton.launch import device
from torch_xla_triton.passes.batching import KERNEL_CALL
from torch_xla_triton.runtime import backend
from torch_xla_triton.xla.custom_call import CustomCall

FORMAT = 1

_DIGEST = re.compile(r'"digest" = "(\w+)"')


def write(call: CustomCall) -> str:
    kernel = None
    if call.target == KERNEL_CALL:
        kernel = _describe(device.loaded[_DIGEST.findall(call.attributes)[0]])
    body = json.dumps({"call": json.loads(call.to_json()), "kernel": kernel}).encode()
    return json.dumps(
        {
            "format": FORMAT,
            "name": call.name,
            "checksum": hashlib.sha256(body).hexdigest(),
            "body": base64.b64encode(zlib.compress(body)).decode(),
        }
    )


@functools.lru_cache(maxsize=256)
def _describe(binary: Binary) -> dict[str, Any]:
    image = device.Image.of(binary)
    return {
        "digest": binary.digest,
        "capability": binary.kernel.compiled.metadata.target.arch,
        "image": {**image._asdict(), "cubin": base64.b64encode(image.cubin).decode()},
        "scalars_in_memory": sorted(binary.indirect),
        "source": sources.describe(binary.kernel.compiled),
    }


def check_format(version: int, what: str) -> None:
    if version > FORMAT:
        raise RuntimeError(
            f"This program holds {what} in format {version}, but this release of torch_xla_triton"
            f" reads formats up to {FORMAT}. Upgrade it."
        )


@functools.lru_cache(maxsize=1024)
def _read(text: str) -> tuple[CustomCall, dict[str, Any] | None]:
    what = "a Triton kernel"
    try:
        header = json.loads(text)
        what = f"Triton kernel '{header['name']}'" if "name" in header else what
        check_format(header["format"], what)
        body = zlib.decompress(base64.b64decode(header["body"], validate=True))
        if hashlib.sha256(body).hexdigest() != header["checksum"]:
            raise ValueError("its checksum is wrong")
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise RuntimeError(
            f"This program's copy of {what} is damaged ({error}). Export it again."
        ) from None
    fields = json.loads(body)
    return CustomCall.from_json(json.dumps(fields["call"])), fields["kernel"]


def call_of(text: str) -> CustomCall:
    return _read(text)[0]


@functools.lru_cache(maxsize=1024)
def load(text: str) -> CustomCall:
    """The call, with its kernel loaded."""
    call, kernel = _read(text)
    if kernel is None:
        return call
    capability = device.gpu().capability
    if kernel["capability"] != capability:
        raise RuntimeError(
            f"This program's Triton kernel '{call.name}' was compiled for compute capability"
            f" {kernel['capability'] / 10}, but this device has {capability / 10}. Export it again"
            " on this kind of GPU."
        )
    cubin = base64.b64decode(kernel["image"]["cubin"])
    if backend.current().on_gpu:
        image = device.Image(**{**kernel["image"], "cubin": cubin})
        device.load_image(call.name, kernel["digest"], image)
    elif kernel["digest"] not in device.loaded:
        if kernel["source"] is None:
            raise NotImplementedError(
                f"This program lacks the source of Triton kernel '{call.name}', so it needs a GPU."
            )
        compiled = sources.recompile(kernel["source"], GPUTarget("cuda", capability, 32))
        indirect = frozenset(map(tuple, kernel["scalars_in_memory"]))
        device.load(Binary(Kernel.of(compiled), indirect, cubin, kernel["digest"]))
    return call
