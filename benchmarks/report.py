"""Sets each of our figures beside its peer's."""

from typing import Any, NamedTuple

_LOSS_TOLERANCE = 0.03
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


ROWS = [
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
    Row("all of it, compiled (µs)", "launch/compiled:us", "eager launch", "launch/cuda:eager_us"),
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
            f"attention {title} (µs)",
            f"attention/xla:ours.{key}",
            f"SDPA, {peer}",
            f"attention/cuda:{peer}.{key}",
        )
        for key, title in (("forward_us", "forward"), ("both_us", "and backward"))
        for peer in ("cudnn", "flash")
    ),
    *(
        Row(
            f"RMSNorm and backward, {title} (µs)",
            f"norm/xla:{key}",
            "Liger on CUDA",
            "norm/cuda:liger_us",
        )
        for key, title in (("liger_us", "Liger's"), ("torch_us", "F.rms_norm"))
    ),
    *(
        Row(f"Llama {title}", f"llama/xla:{key}", peer, f"llama/{peer}:{key}")
        for key, title in (("step_ms", "step (ms)"), ("peak_gib", "peak (GiB)"))
        for peer in ("eager", "compile", "liger")
    ),
    Row("Llama warm-up, cached (s)", "llama/xla-cached:warm_up_s", "cold", "llama/xla:warm_up_s"),
]


def table(figures: dict[str, Any]) -> str:
    lines = [figures["gpu"], "", "| what | ours | peer | | ratio |", "|---|--:|---|--:|--:|"]
    for row in ROWS:
        if row.ours in figures and row.peer in figures:
            ours, peer = figures[row.ours], figures[row.peer]
            lines.append(
                f"| {row.what} | {ours:.1f} | {row.peer_name} | {peer:.1f} | {ours / peer:.2f} |"
            )
    extra = [count for key, count in figures.items() if key.endswith("fills_and_copies")]
    if extra:
        lines += ["", f"Fills and copies in the large kernels' optimized HLO: {sum(extra)}"]
    if gaps := _loss_gaps(figures):
        worst = ", ".join(f"{name} {gap:.1%}" for name, gap in gaps.items())
        lines += ["", f"Largest difference from eager PyTorch's loss: {worst}"]
    return "\n".join(lines)


def _loss_gaps(figures: dict[str, Any]) -> dict[str, float]:
    reference = figures.get("llama/eager:losses")
    return {
        key.removesuffix(":losses"): max(
            abs(a / b - 1) if a == a else 1 for a, b in zip(losses, reference, strict=True)
        )
        for key, losses in figures.items()
        if reference and key.endswith(":losses") and losses is not reference
    }


def diverging_losses(figures: dict[str, Any]) -> list[str]:
    gaps = _loss_gaps(figures)
    return [
        f"{name} trains differently from eager" for name in gaps if gaps[name] > _LOSS_TOLERANCE
    ]
