"""Sets each of our figures beside its peer's."""

import math
import statistics
from typing import Any, NamedTuple

# By a number of steps, how far a loss may be from eager's until then, as a share of its first.
# Rounding differences grow as training goes on.
_LOSS_TOLERANCES = {20: 0.03, None: 0.1}
_ON_CUDA = ("eager", "compile", "compile+graphs")
_WITH_LIGER = (*_ON_CUDA, "liger", "liger+compile")
# Each training workload's peers. Liger has kernels for the first three only.
PEERS = {
    **dict.fromkeys(("llama", "qwen", "moe"), _WITH_LIGER),
    **dict.fromkeys(("gpt2", "bert", "vit", "resnet"), _ON_CUDA),
}
DECODING_BATCHES = (1, 16)
LIBRARY_CASES = {
    "torch_rms_norm": "F.rms_norm",
    "rms_norm": "Liger's RMSNorm",
    "swiglu": "Liger's SwiGLU",
    "linear_cross_entropy": "Liger's fused linear cross entropy",
    "compiled_linear_cross_entropy": "Liger's compiled loss",
    "delta_rule": "fla's chunked delta rule",
}
_LARGE_KERNELS = {
    "add": "add, 2^26 elements",
    "softmax": "softmax, 16384 x 4096",
    "matmul": "bf16 matmul, 8192",
    "in_place": "update in place",
    "slice": "write to a slice",
}


class Row(NamedTuple):
    what: str
    ours: str
    peer_name: str
    peer: str


def training_rows(figures: dict[str, Any]) -> list[Row]:
    """The step beside that of its fastest peer, and the rest beside `torch.compile`'s."""
    rows = []
    for name, peers in PEERS.items():
        best = min(peers, key=lambda peer: figures.get(f"{name}/{peer}:step_ms", math.inf))
        rows.append(Row(f"{name} step (ms)", f"{name}/xla:step_ms", best, f"{name}/{best}:step_ms"))
    for title, ours, key in (
        ("peak (GiB)", "{}/xla", "peak_gib"),
        ("first step (s)", "{}/xla", "first_step_s"),
        ("first step, cached (s)", "cached/{}", "first_step_s"),
    ):
        rows += [
            Row(f"{name} {title}", f"{ours.format(name)}:{key}", "compile", f"{name}/compile:{key}")
            for name in PEERS
        ]
    return rows


_ROWS = [
    Row("llama peak (GiB)", "llama/xla:peak_gib", "liger", "llama/liger:peak_gib"),
    *(
        Row(
            f"llama, not compiled: {title}",
            f"uncompiled/llama/xla:{key}",
            "eager",
            f"uncompiled/llama/cuda:{key}",
        )
        for key, title in (("step_ms", "step (ms)"), ("peak_gib", "peak (GiB)"))
    ),
    *(
        Row(
            f"decoding, batch {size} (ms a token)",
            f"decode/xla/{size}:token_ms",
            "static cache, CUDA graphs",
            f"decode/cuda/{size}:token_ms",
        )
        for size in DECODING_BATCHES
    ),
    *(
        Row(
            f"{title} ({unit})",
            f"large/xla:{case}.{key}",
            "Triton on CUDA",
            f"large/cuda:{case}.{key}",
        )
        for key, unit in (("us", "µs"), ("mib", "MiB"))
        for case, title in _LARGE_KERNELS.items()
    ),
    Row("trace a launch (µs)", "launch/xla:trace_us", "eager launch", "launch/cuda:eager_us"),
    Row(
        "trace one on a slice (µs)",
        "views/launches:slice_us",
        "on a whole tensor",
        "views/launches:whole_us",
    ),
    Row(
        "a first graph, 100 columns (ms)",
        "views/launches:columns_ms",
        "100 rows",
        "views/launches:rows_ms",
    ),
    *(
        Row(
            f"reshape a {view} (µs)",
            f"views/xla:{view}_us",
            "without `init()`",
            f"views/stock:{view}_us",
        )
        for view in ("slice", "transpose")
    ),
    Row(
        "execute it, same buffers (µs)",
        "launch/xla:same_buffers_us",
        "jax-triton",
        "launch/jax:same_buffers_us",
    ),
    Row(
        "execute it, same buffers (µs)",
        "launch/xla:same_buffers_us",
        "CUDA graph",
        "launch/cuda:graph_us",
    ),
    *(
        Row(f"execute it, {title} (µs)", f"launch/xla:{key}", "jax-triton", f"launch/jax:{key}")
        for key, title in (
            ("new_batch_us", "new input and output"),
            ("all_new_us", "all read a new buffer"),
            ("mixed_us", "new input, XLA operators between"),
        )
    ),
    Row(
        "a graph of one launch (µs)",
        "launch/xla:one_launch_us",
        "eager launch",
        "launch/cuda:one_launch_us",
    ),
    Row(
        "all of it, compiled (µs)", "launch/compiled:us", "CUDA graph", "launch/cuda:short_graph_us"
    ),
    *(
        Row(f"1 GiB {title} (ms)", f"exchange/xla:{key}_ms", "CUDA copy", "exchange/xla:copy_ms")
        for key, title in (
            ("to_xla", "to XLA"),
            ("to_cuda", "to CUDA"),
            ("from_dlpack", "shared with XLA"),
            ("to_dlpack", "first shared by XLA"),
        )
    ),
    *(
        Row(
            f"10,000 launches: {title}",
            f"scaling/10000:{key}",
            "1,000 launches",
            f"scaling/1000:{key}",
        )
        for key, title in (
            ("trace_ms", "trace (ms)"),
            ("compile_ms", "compile (ms)"),
            ("host_mib", "host (MiB)"),
        )
    ),
    *(
        Row(
            f"attention {title}{how} (µs)",
            f"attention/xla:{ours}.{key}",
            f"SDPA, {peer}",
            f"attention/cuda:{peer}.{key}",
        )
        for ours, how, peer in (("ours", "", "cudnn"), ("triton", ", in Triton", "flash"))
        for key, title in (("forward_us", "forward"), ("both_us", "and backward"))
    ),
    *(
        Row(
            f"{title} and backward{note} (µs)",
            f"library/xla/{name}:{key}",
            "on CUDA",
            f"library/cuda/{name}:{key}",
        )
        for name, title in LIBRARY_CASES.items()
        for key, note in (("device_us", ""), ("total_us", ", with tracing"))
    ),
    *(
        Row(
            f"{title} and backward (MiB)",
            f"library/xla/{name}:added_mib",
            "on CUDA",
            f"library/cuda/{name}:added_mib",
        )
        for name, title in LIBRARY_CASES.items()
        if name.endswith("linear_cross_entropy")
    ),
]


def rows(figures: dict[str, Any]) -> list[Row]:
    """Those that have both their figures."""
    every = (*training_rows(figures), *_ROWS)
    return [row for row in every if row.ours in figures and row.peer in figures]


def _every_contestant(figures: dict[str, Any]) -> list[str]:
    ways = ("xla", *_WITH_LIGER)
    lines = [f"| ms a step, peak GiB | {' | '.join(ways)} |", "|---|" + "--:|" * len(ways)]
    for name in PEERS:
        cells = [
            [figures.get(f"{name}/{way}:{key}") for key in ("step_ms", "peak_gib")] for way in ways
        ]
        texts = ["" if None in cell else "{:.1f}, {:.1f}".format(*cell) for cell in cells]
        lines.append(f"| {name} | {' | '.join(texts)} |")
    return lines


def table(figures: dict[str, Any]) -> str:
    lines = [figures["gpu"], "", "| what | ours | peer | | ratio |", "|---|--:|---|--:|--:|"]
    steps = []
    for row in rows(figures):
        ours, peer = figures[row.ours], figures[row.peer]
        lines.append(
            f"| {row.what} | {ours:.4g} | {row.peer_name} | {peer:.4g} | {ours / peer:.2f} |"
        )
        if row.ours.removesuffix("/xla:step_ms") in PEERS:
            steps.append(ours / peer)
    if steps:
        lines += [
            "",
            f"Geometric mean of the steps' ratios: {statistics.geometric_mean(steps):.2f}",
        ]
        lines += ["", *_every_contestant(figures)]
    extra = [count for key, count in figures.items() if key.endswith("fills_and_copies")]
    if extra:
        lines += ["", f"Fills and copies in the large kernels' optimized HLO: {sum(extra)}"]
    if gaps := _loss_gaps(figures):
        worst = ", ".join(f"{name} {gap:.1%}" for name, gap in gaps.items())
        lines += ["", f"Largest difference from eager's loss, as a share of its first: {worst}"]
    return "\n".join(lines)


def _loss_gaps(figures: dict[str, Any], steps: int | None = None) -> dict[str, float]:
    gaps = {}
    for key, losses in figures.items():
        name, _, figure = key.partition(":")
        workload = next((part for part in name.split("/") if part in PEERS), None)
        eager = "uncompiled/llama/cuda" if name.startswith("uncompiled") else f"{workload}/eager"
        reference = figures.get(f"{eager}:losses")
        if figure == "losses" and reference and losses is not reference:
            pairs = zip(losses[:steps], reference[:steps], strict=True)
            gaps[name] = max(abs(a - b) / reference[0] if a == a else 1 for a, b in pairs)
    return gaps


def diverging_losses(figures: dict[str, Any]) -> list[str]:
    names = {
        name
        for steps, tolerance in _LOSS_TOLERANCES.items()
        for name, gap in _loss_gaps(figures, steps).items()
        if gap > tolerance
    }
    return [f"{name} trains differently from eager" for name in sorted(names)]
