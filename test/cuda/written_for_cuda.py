"""Plays a library that was written for CUDA. test_as_cuda.py names it in `as_cuda`."""

import ctypes
import importlib.util
from typing import NamedTuple

import torch
import torch.cuda as gpu
import triton
import triton.language as tl
from torch.amp import custom_bwd, custom_fwd
from torch.cuda import get_device_capability

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MULTIPROCESSORS = torch.cuda.get_device_properties(0).multi_processor_count


@triton.jit
def _scale(x, out, factor, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count).to(tl.float32) * factor, at < count)


def scale(x, factor):
    assert x.is_cuda and x.device.type == "cuda" and torch.cuda.is_bf16_supported()
    assert torch.cuda.get_device_properties(x.device).major == get_device_capability()[0]
    out = torch.empty(x.shape, device=DEVICE)
    with torch.cuda.device(x.device):
        _scale[(triton.cdiv(x.numel(), 16),)](x.contiguous(), out, factor, x.numel(), 16)
    return out


@torch.compile(fullgraph=True)
def compiled_helper(x):
    if not x.is_cuda:
        return x
    one = torch.ones(1, device="cuda") * x.new_ones(1, device=DEVICE) * torch.ones(1).cuda()
    one = (one * torch.ones(1, device=torch.device("cuda", 0))).to("cuda")
    return scale(x + one, 3.0)


def _with_default_device():
    with torch.device("cuda"):
        return torch.ones(2)


class _Layer(torch.nn.Linear):
    pass


def _with_keywords(device):
    assert device == "cuda"
    keywords = {"device": device, "dtype": None}
    return torch.ones(2, **keywords)


def _with_data():
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.data = parameter.data.cuda()
    assert type(parameter) is torch.nn.Parameter and parameter.requires_grad
    return parameter


ALLOCATIONS = {
    "data": _with_data,
    "name": lambda: torch.ones(2, device="cuda"),
    "index": lambda: torch.ones(2, device=torch.cuda.current_device()),
    "formatted": lambda: torch.ones(2, device=f"cuda:{gpu.current_device()}"),
    "object": lambda: torch.ones(2, device=torch.device("cuda", 0)),
    "to": lambda: torch.ones(2).to(DEVICE, torch.float16),
    "method": lambda: torch.ones(2).cuda(non_blocking=True),
    "type": lambda: torch.ones(2, device=torch.ones(1).cuda().device.type),
    "module": lambda: torch.nn.Linear(2, 2).cuda().weight,
    "inherited": lambda: _Layer(2, 2, device="cuda").weight,
    "keywords": lambda: _with_keywords(device="cuda"),
    "default": _with_default_device,
    "generator": lambda: torch.randn(2, device="cuda", generator=torch.Generator("cuda")),
    "accelerator": lambda: torch.ones(2, device=torch.accelerator.current_accelerator()),
}


class Token(NamedTuple):
    type: str
    is_cuda: str
    cuda: object
    to: object


def read(value):
    return value.type, value.is_cuda, value.cuda(), value.to(0)


def views_of(x):
    module = getattr(torch, x.device.type)
    return str(x.device), f"{x.device}", getattr(x, "is_cuda", None), module.is_available()


def run_generated(source, folder):
    scope = {}
    exec(source, scope)
    (path := folder / "generated.py").write_text(source)
    spec = importlib.util.spec_from_file_location("any_name", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return scope["answer"], module.answer


def on_a_side_stream(x):
    side, start, end = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in "ab")
    side.wait_stream(torch.cuda.current_stream())
    start.record()
    with torch.cuda.stream(side), torch.cuda.nvtx.range("scale"):
        x.record_stream(side)
        out = scale(x, 2.0)
    end.record()
    torch.cuda.synchronize()
    return out, start.elapsed_time(end)


def capture():
    return torch.cuda.CUDAGraph()


def next_seed():
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    state = generator.get_state()
    drawn = state.view(torch.int64).tolist()
    state.view(torch.int64)[1] += 4
    generator.set_state(state)
    return drawn


class Square(torch.autograd.Function):
    seen = ()

    @staticmethod
    @custom_fwd(device_type="cuda")
    def forward(ctx, x):
        Square.seen = (torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda"))
        return x @ x

    @staticmethod
    @custom_bwd(device_type="cuda")
    def backward(ctx, upstream):
        Square.seen += ((upstream.float() @ upstream.float()).dtype,)
        return upstream


_library = torch.library.Library("written_for_cuda", "DEF")
for _name in ("spread", "native", "native_or_portable"):
    _library.define(f"{_name}(Tensor x) -> Tensor")
_library.define("scale_(Tensor(a!) x, float factor) -> ()")


@torch.library.impl(_library, "spread", "CUDA")
def _spread(x):
    out = torch.zeros(2 * len(x), device="cuda")
    out[::2] = scale(x, 2.0)
    return out


def _scale_in_place(x, factor):
    x.copy_(scale(x, factor))


def _call_native(x):
    ctypes.CDLL(None).strlen(ctypes.c_void_p(x.data_ptr()))


_library.impl("scale_", _scale_in_place, "CUDA")
_library.impl("native", _call_native, "CUDA")
_library.impl("native_or_portable", _call_native, "CUDA")
_library.impl("native_or_portable", torch.neg, "CompositeExplicitAutograd")
torch.library.register_fake("written_for_cuda::spread", lambda x: x.new_empty(2 * len(x)))
torch.library.register_fake("written_for_cuda::scale_", lambda x, factor: None)


@torch.library.custom_op("written_for_cuda::triple", mutates_args=(), device_types="cuda")
def triple(x: torch.Tensor) -> torch.Tensor:
    return scale(x, 3.0)


def replace_sine(library):
    library.impl("sin", lambda x: scale(x, 5.0), "CUDA")
