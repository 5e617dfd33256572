"""Sets each of our figures beside its peer's, in the tables that the README and the docs hold."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks import correctness
from benchmarks.correctness import Figures

_ON_CUDA = ("eager", "compile", "compile+graphs")
_WITH_LIGER = (*_ON_CUDA, "liger", "liger+compile")
# Each training workload's peers. Liger has kernels for the decoders in bf16 only.
PEERS = {
    **dict.fromkeys(("llama", "qwen", "moe"), _WITH_LIGER),
    **dict.fromkeys(("gpt2", "bert", "vit", "resnet", "dit", "convnext", "unet", "flex"), _ON_CUDA),
    "wide": (*_ON_CUDA, "liger"),
    "wide8": _ON_CUDA,
}
# These are timed with neither side compiled.
UNCOMPILED = ("llama", "deep")
SHALLOW_WORKLOADS = ("gpt2", "bert", "resnet")
JOBS = {
    "classify": "fine-tuning BERT",
    "sft": "fine-tuning a small Llama",
    "embed": "embedding text",
    "requests": "generating for 20 prompts",
}
JOB_WAYS = ("xla", "xla+cached", "eager", "compile")
# Each decoding workload's title and peer.
DECODING = {
    "single": ("decoding, batch 1", "static"),
    "batched": ("decoding, batch 16", "static"),
    "t5": ("decoding with T5", "eager"),
    "whisper": ("decoding with Whisper", "eager"),
}
FLEX_CASES = {
    "causal": "causal",
    "window": "sliding window",
    "documents": "documents",
    "alibi": "ALiBi",
}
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
_PEER_TITLES = {
    "eager": "eager PyTorch",
    "compile": "`torch.compile`",
    "compile+graphs": "`torch.compile` with CUDA graphs",
    "static": "static cache, CUDA graphs",
    "liger": "Liger",
    "liger+compile": "Liger with `torch.compile`",
}


class Row(NamedTuple):
    """`ours` and `peer` name figures."""

    what: str
    ours: str
    peer_name: str
    peer: str


def _beside(ours: str, peer_name: str, peer: str, titles: dict[str, str]) -> list[Row]:
    """A row for each figure that two contestants share."""
    return [Row(what, f"{ours}:{key}", peer_name, f"{peer}:{key}") for key, what in titles.items()]


_UNCOMPILED = [
    row
    for name in UNCOMPILED
    for row in _beside(
        f"uncompiled/{name}/xla",
        "eager",
        f"uncompiled/{name}/eager",
        {
            "step_ms": f"{name}, not compiled: step (ms)",
            "peak_gib": f"{name}, not compiled: peak (GiB)",
        },
    )
]
_DECODING = [
    Row(
        f"{title} (ms a token)",
        f"decode/{name}/xla:token_ms",
        _PEER_TITLES[peer],
        f"decode/{name}/{peer}:token_ms",
    )
    for name, (title, peer) in DECODING.items()
]
_LAUNCHES = [
    Row("trace a launch (µs)", "launch/xla:trace_us", "eager launch", "launch/cuda:eager_us"),
    *_beside(
        "launch/xla",
        "jax-triton",
        "launch/jax",
        {
            "new_batch_us": "execute a launch, new input and output (µs)",
            "all_new_us": "execute a launch, all read a new buffer (µs)",
            "mixed_us": "execute a launch, new input, XLA operators between (µs)",
            "same_buffers_us": "execute a launch, same buffers (µs)",
        },
    ),
    Row(
        "execute a launch, same buffers (µs)",
        "launch/xla:same_buffers_us",
        "CUDA graph",
        "launch/cuda:graph_us",
    ),
    Row(
        "a launch under `torch.compile` (µs)",
        "launch/compiled:us",
        "CUDA graph",
        "launch/cuda:short_graph_us",
    ),
    *_beside(
        "launch/xla", "eager launch", "launch/cuda", {"one_launch_us": "a graph of one launch (µs)"}
    ),
    *_beside(
        "scaling/10000",
        "1,000 launches",
        "scaling/1000",
        {
            "trace_ms": "10,000 launches: trace (ms)",
            "compile_ms": "10,000 launches: compile (ms)",
            "host_mib": "10,000 launches: host memory (MiB)",
        },
    ),
]
_VIEWS = [
    Row(
        "trace a launch on a slice (µs)",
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
    *_beside(
        "views/xla",
        "without `init()`",
        "views/stock",
        {f"{view}_us": f"reshape a {view} (µs)" for view in ("slice", "transpose")},
    ),
]
_PAIRS = {
    "uncompiled": _UNCOMPILED,
    "float8": _beside("wide8/xla", "our wide", "wide/xla", {"step_ms": "wide8 step (ms)"}),
    "decoding": _DECODING,
    "attention": [
        Row(
            f"{title}{how} (µs)",
            f"attention/xla:{ours}.{key}",
            f"SDPA, {peer}",
            f"attention/cuda:{peer}.{key}",
        )
        for ours, how, peer in (("ours", "", "cudnn"), ("triton", ", in Triton", "flash"))
        for key, title in (("forward_us", "forward"), ("both_us", "forward and backward"))
    ],
    "flex attention": [
        Row(
            f"{title} (µs)",
            f"flex_attention/xla/{case}:us",
            _PEER_TITLES["compile"],
            f"flex_attention/cuda/{case}:us",
        )
        for case, title in FLEX_CASES.items()
    ],
    "recurrent layers": _beside("lstm/xla", "cuDNN", "lstm/cuda", {"step_ms": "LSTM step (ms)"}),
    "large kernels": _beside(
        "large/xla",
        "Triton on CUDA",
        "large/cuda",
        {
            f"{case}.{key}": f"{title} ({unit})"
            for key, unit in (("us", "µs"), ("mib", "MiB"))
            for case, title in _LARGE_KERNELS.items()
        },
    ),
    "launches": _LAUNCHES,
    "views": _VIEWS,
    "exchange": [
        Row(f"1 GiB {title} (ms)", f"exchange/xla:{key}_ms", "CUDA copy", "exchange/xla:copy_ms")
        for key, title in (
            ("to_xla", "to XLA"),
            ("to_cuda", "to CUDA"),
            ("from_dlpack", "shared with XLA"),
            ("to_dlpack", "first shared by XLA"),
        )
    ],
    "libraries": [
        row
        for name, title in LIBRARY_CASES.items()
        for row in _beside(
            f"library/xla/{name}",
            "on CUDA",
            f"library/cuda/{name}",
            {"device_us": f"{title} (µs)", "total_us": f"{title}, with tracing (µs)"}
            | ({"added_mib": f"{title} (MiB)"} if name.endswith("cross_entropy") else {}),
        )
    ],
}


class Table:
    """Its rows leave out what the run did not measure, and `missing` names those figures."""

    def __init__(self, figures: Figures, labels: Sequence[str], numbers: Sequence[str]) -> None:
        self._figures, self._labels, self._numbers = figures, labels, numbers
        self.rows: list[Sequence[str]] = []
        self.missing: list[str] = []

    def read(self, *keys: str) -> list[float] | None:
        missing = [key for key in keys if key not in self._figures]
        self.missing += missing
        return None if missing else [self._figures[key] for key in keys]

    def ratio(self, row: Row) -> float | None:
        pair = self.read(row.ours, row.peer)
        return pair and pair[0] / pair[1]

    def markdown(self) -> str:
        first, *others = (*self._labels, *self._numbers)
        gpu = self._figures["gpu"].partition(",")[0]
        titles = (f"{first} on an {gpu}".strip(), *others)
        header, *rows = (f"| {' | '.join(cells)} |" for cells in (titles, *self.rows))
        rule = "|" + "---|" * len(self._labels) + "--:|" * len(self._numbers)
        return "\n".join([header, rule, *rows])


def _step_rows(figures: Figures) -> dict[str, Row]:
    """Each step beside that of its fastest peer, among those that train correctly."""
    rows, failed = {}, correctness.failures(figures)
    for name, peers in PEERS.items():
        times = {
            peer: figures.get(f"{name}/{peer}:step_ms", math.inf)
            for peer in peers
            if f"{name}/{peer}" not in failed
        }
        best = min(times, key=times.__getitem__, default="eager")
        ours, theirs = f"{name}/xla:step_ms", f"{name}/{best}:step_ms"
        rows[name] = Row(f"{name} step (ms)", ours, _PEER_TITLES[best], theirs)
    return rows


def _peak_row(name: str) -> Row:
    ours, theirs = f"{name}/xla:peak_gib", f"{name}/compile:peak_gib"
    return Row(f"{name} peak (GiB)", ours, _PEER_TITLES["compile"], theirs)


def charted_rows(figures: Figures) -> list[Row]:
    every = (*_step_rows(figures).values(), *map(_peak_row, PEERS), *_UNCOMPILED, *_DECODING)
    return [row for row in every if row.ours in figures and row.peer in figures]


def _text(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"


def _needs_every_peer(table: Table, name: str) -> None:
    """A peer that did not run might have been the fastest."""
    peers = {f"{name}/{peer}" for peer in PEERS[name]} - correctness.EXPECTED_FAILURES.keys()
    table.read(*(f"{peer}:step_ms" for peer in sorted(peers)))


def _beside_eager(job: str, way: str, figure: str) -> Row:
    return Row(job, f"jobs/{job}/{way}:{figure}", "eager", f"jobs/{job}/eager:{figure}")


# The columns of a job: our way, and its figure.
_OF_JOBS = {
    "whole job, empty cache": ("xla", "job_s"),
    "whole job, second process": ("xla+cached", "job_s"),
    "warm step": ("xla", "step_ms"),
    "peak memory": ("xla", "peak_gib"),
}


def _job_ratios(figures: Figures) -> Table:
    table = Table(figures, ("ratio to eager PyTorch",), [*_OF_JOBS])
    for name, title in JOBS.items():
        if any(ratios := [table.ratio(_beside_eager(name, *each)) for each in _OF_JOBS.values()]):
            table.rows.append((title, *map(_text, ratios)))
    return table


def _jobs(figures: Figures) -> Table:
    numbers = "whole job (s)", "batches", "warm step (ms)", "peak (GiB)", "large graphs", "error"
    table, errors = Table(figures, ("job", "way"), numbers), correctness.job_errors(figures)
    titles = {"xla": "ours, empty cache", "xla+cached": "ours, second process", **_PEER_TITLES}
    for name, way in itertools.product(JOBS, JOB_WAYS):
        own = f"jobs/{name}/{way}"
        keys = [f"{own}:{key}" for key in ("job_s", "job_batches", "peak_gib", "large_graphs")]
        found: Any = table.read(*keys)
        if found:
            time, batches, peak, graphs = found
            step = figures.get(f"{own}:step_ms")
            cells = f"{time:.1f}", str(batches), f"{step:.1f}" if step else "", f"{peak:.1f}"
            of_losses = None if way == "eager" else errors.get(own)
            error = _text(figures.get(f"{own}:token_error", of_losses))
            table.rows.append((name, titles[way], *cells, str(graphs) * (way == "xla"), error))
    return table


def _headlines(figures: Figures) -> Table:
    table, steps = Table(figures, ("", "peer"), ("time", "memory")), _step_rows(figures)
    for name, title in ("llama", "Llama"), ("gpt2", "GPT-2"), ("resnet", "ResNet"):
        _needs_every_peer(table, name)
        if time := table.ratio(steps[name]):
            peak = _text(table.ratio(_peak_row(name)))
            table.rows.append((f"training {title}", steps[name].peer_name, _text(time), peak))
    by_figure = {row.ours: row for rows in _PAIRS.values() for row in rows}
    for what, peer, key in (
        ("decoding, batch 1", "a static cache with CUDA graphs", "decode/single/xla:token_ms"),
        ("a large Triton softmax", "the same kernel on CUDA tensors", "large/xla:softmax.us"),
        ("200 tiny launches, compiled", "a CUDA graph", "launch/compiled:us"),
    ):
        if time := table.ratio(by_figure[key]):
            table.rows.append((what, peer, _text(time), ""))
    return table


def _training_ratios(figures: Figures) -> Table:
    table, times = Table(figures, ("", "fastest peer"), ("time", "memory")), []
    for name, row in _step_rows(figures).items():
        _needs_every_peer(table, name)
        if time := table.ratio(row):
            times.append(time)
            peak = _text(table.ratio(_peak_row(name)))
            table.rows.append((name, row.peer_name, _text(time), peak))
    if times:
        table.rows.append(("geometric mean", "", _text(statistics.geometric_mean(times)), ""))
    return table


def _training_steps(figures: Figures) -> Table:
    ways, failed = ("xla", *_WITH_LIGER), correctness.failures(figures)
    table = Table(figures, ("ms a step, peak GiB,",), ways)

    def cell(name: str, way: str) -> str:
        if f"{name}/{way}" in failed:
            return "fails"
        keys = f"{name}/{way}:step_ms", f"{name}/{way}:peak_gib"
        pair = way in ("xla", *PEERS[name]) and table.read(*keys)
        return "{:.1f}, {:.1f}".format(*pair) if pair else ""

    for name in PEERS:
        if any(cells := [cell(name, way) for way in ways]):
            table.rows.append((name, *cells))
    return table


def _first_steps(figures: Figures) -> Table:
    titles = "`torch.compile`, cold", "ours, cold", "ratio", "ours, with the cache", "ratio"
    table = Table(figures, ("first step (s)",), titles)
    for name in PEERS:
        contestants = f"{name}/compile", f"{name}/xla", f"cached/{name}"
        if times := table.read(*(f"{each}:first_step_s" for each in contestants)):
            peer, *ours = times
            cells = [text for time in ours for text in (f"{time:.1f}", _text(time / peer))]
            table.rows.append((name, f"{peer:.1f}", *cells))
    return table


def _checks(figures: Figures) -> Table:
    table = Table(figures, ("our error as a share of its bound,",), ("worst gradient", "losses"))
    verdicts = correctness.verdicts(figures)
    for name in (*PEERS, *(f"shallow/{name}" for name in SHALLOW_WORKLOADS)):
        if table.read(f"{name}/xla:comparisons"):
            _, *errors = verdicts[f"{name}/xla"]
            table.rows.append((name, *map(_text, errors)))
    return table


def _pairs(figures: Figures, rows: list[Row]) -> Table:
    table = Table(figures, ("", "peer"), ("ours", "peer's", "ratio"))
    for row in rows:
        if pair := table.read(row.ours, row.peer):
            numbers = (f"{number:.4g}" for number in pair)
            table.rows.append((row.what, row.peer_name, *numbers, _text(pair[0] / pair[1])))
    return table


def tables(figures: Figures) -> dict[str, Table]:
    return {
        "job ratios": _job_ratios(figures),
        "jobs": _jobs(figures),
        "headlines": _headlines(figures),
        "training ratios": _training_ratios(figures),
        "training steps": _training_steps(figures),
        "first steps": _first_steps(figures),
        "training checks": _checks(figures),
        **{name: _pairs(figures, rows) for name, rows in _PAIRS.items()},
    }


def merged(parts: list[Figures]) -> Figures:
    """A contestant's figures come from the last part that ran it."""
    if len(kinds := {part["gpu"] for part in parts}) > 1:
        raise SystemExit(f"The figures are from different GPUs: {sorted(kinds)}")
    figures: Figures = {}
    for part in parts:
        rerun = {key.partition(":")[0] for key in part}
        figures = {k: v for k, v in figures.items() if k.partition(":")[0] not in rerun} | part
    return figures


def text(figures: Figures) -> str:
    paragraphs = [f"GPU and driver: {figures['gpu']}"]
    for name, table in tables(figures).items():
        if table.rows:
            paragraphs += [f"## {name.capitalize()}", table.markdown()]
    if extra := [count for key, count in figures.items() if key.endswith("fills_and_copies")]:
        paragraphs.append(f"Fills and copies in the large kernels' optimized HLO: {sum(extra)}")
    return "\n\n".join(paragraphs)
