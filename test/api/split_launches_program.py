"""Plain launches under SPMD, on a mesh of every device. See Note [Sharded launches]."""

import contextlib
import logging.handlers
import os
import re
from pathlib import Path

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
import triton
import triton.language as tl
from report import run_checks
from support import add, affine, assert_close, assert_equal, counter, over, row_sum, xla
from torch_xla.experimental.scan import scan

import torch_xla_triton
from torch_xla_triton.launch.sharded import reporting

RANK = os.environ.get("RANK", "0")
DUMPS = Path(os.environ["REPORTS"], f"dumps{RANK}")
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={DUMPS}"
torch_xla_triton.init()
xr.use_spmd()
torch.manual_seed(0)  # Each rank makes all of the data.
DEVICES = xr.global_runtime_device_count()
MESH = xs.Mesh(range(DEVICES), (DEVICES,), ("data",))
ROWS = 2 * DEVICES
MOVES = re.compile(r" (?:all-gather|all-to-all|collective-permute)(?:-start)?\(")


def sharded(values, spec=None, mesh=MESH):
    tensor = xla(values)
    xs.mark_sharding(tensor, mesh, spec or ("data", *[None] * (values.dim() - 1)))
    return tensor


@contextlib.contextmanager
def expecting(splits, moves=False, marker="triton_kernel_call"):
    """Syncs. Checks how many launches were split, and whether any data moves between devices."""

    def dumps():
        return set(DUMPS.glob("*SyncTensorsGraph*after_optimizations.txt"))

    torch_xla.sync(wait=True)
    before, count = dumps(), counter("TritonSplitLaunches")
    yield
    torch_xla.sync(wait=True)
    text = "".join(file.read_text() for file in dumps() - before)
    assert marker in text
    assert counter("TritonSplitLaunches") - count == splits
    assert moves is None or bool(MOVES.search(text)) == moves, text


@contextlib.contextmanager
def logged():
    """The warnings, where every tensor counts as large."""
    handler, messages = logging.handlers.BufferingHandler(100), []
    logger, large = logging.getLogger("torch_xla_triton"), reporting.LARGE_BYTES
    logger.addHandler(handler)
    reporting.LARGE_BYTES = 1
    try:
        yield messages
    finally:
        reporting.LARGE_BYTES = large
        logger.removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]


def sum_rows(x):
    out = torch.empty(x.shape[0], device=x.device)
    row_sum[(x.shape[0],)](x, out, x.stride(0), x.shape[1], BLOCK=8)
    return out


@triton.jit
def tell_ids(x, out, bias, columns):
    """The rows are along the grid's second axis."""
    column, row = tl.program_id(0), tl.program_id(1)
    told = 100 * row + 10 * tl.num_programs(1) + tl.num_programs(0) + tl.load(bias + column)
    tl.store(out + row * columns + column, tl.load(x + row * columns + column) + told)


def global_meanings():
    """A shard has 24 bytes, so a pointer that is moved back by one is misaligned."""
    x, bias = torch.randn(ROWS, 3), torch.randn(3)
    with logged() as messages, expecting(splits=1):
        out = torch.empty(ROWS, 3, device="xla")
        tell_ids[(3, ROWS)](sharded(x), out, xla(bias), 3)
    assert_close(out, x + 100 * torch.arange(ROWS)[:, None] + 10 * ROWS + 3 + bias)
    assert not messages


def inferred_and_in_place():
    x, weight = torch.randn(ROWS, 4), torch.randn(4, 8)
    with expecting(splits=3):
        hidden = (sharded(x) @ xla(weight)).tanh()
        over(affine, hidden, hidden, hidden, 2.0, 1.0, block=8)
        total = torch.empty_like(hidden)
        over(add, hidden, hidden, hidden.cos(), total, block=16)
        result = sum_rows(total)
    expected = 2 * (x @ weight).tanh() + 1
    assert_close(hidden, expected)
    assert_close(result, (expected + expected.cos()).sum(1))


def beside_sharded_weights():
    """As under FSDP: a product of two sharded tensors keeps the rows of the launch before it."""
    x, weight = torch.randn(8 * ROWS, 8), torch.randn(8, 8)
    with expecting(splits=2, moves=True):
        over(affine, x, sharded(x), hidden := torch.empty_like(x, device="xla"), 2.0, 1.0, block=8)
        result = sum_rows(hidden @ sharded(weight).t())
    assert_close(result, ((2 * x + 1) @ weight.t()).sum(1), atol=1e-4, rtol=1e-4)


@triton.jit
def read_next_row(x, out, columns: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, columns)
    following = tl.minimum(row + 1, tl.num_programs(0) - 1)
    tl.store(out + row * columns + lanes, tl.load(x + following * columns + lanes))


@triton.jit
def write_next_row(x, out, columns: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, columns)
    following = (row + 1) % tl.num_programs(0)
    tl.store(out + following * columns + lanes, tl.load(x + row * columns + lanes))


@triton.jit
def sum_columns(x, out, columns: tl.constexpr):
    lanes = tl.arange(0, columns)
    tl.atomic_add(out + lanes, tl.load(x + tl.program_id(0) * columns + lanes))


@triton.jit
def scatter_rows(x, out, index, columns: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, columns)
    tl.store(out + tl.load(index + row) * columns + lanes, tl.load(x + row * columns + lanes))


def programs_that_cross_shards():
    x, order = torch.randn(ROWS, 4), torch.randperm(ROWS)
    with logged() as messages:
        # The second graph has the same launches, and must warn of none again.
        for change in (torch.neg, torch.abs):
            with expecting(splits=0, moves=True):
                given = change(sharded(x))
                read, written, scattered = (torch.empty_like(given) for _ in range(3))
                total = torch.zeros(4, device="xla")
                read_next_row[(ROWS,)](given, read, 4)
                write_next_row[(ROWS,)](given, written, 4)
                sum_columns[(ROWS,)](given, total, 4)
                scatter_rows[(ROWS,)](given, scattered, xla(order), 4)
            assert_equal(read, change(x)[[*range(1, ROWS), -1]])
            assert_equal(written, change(x).roll(1, 0))
            assert_close(total, change(x).sum(0))
            assert_equal(scattered, change(x)[order.argsort()])
    reasons = {re.match(r"Triton kernel '(\w+)': argument 'x'", each)[1]: each for each in messages}
    assert len(messages) == len(reasons) == 4, messages
    assert "read only its own shard" in reasons.pop("read_next_row")
    assert all("to write argument 'out'" in each for each in reasons.values())
    assert all("shard_map" in each for each in messages)


@triton.jit
def sum_pairs(x, out, columns: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, columns)
    tl.atomic_add(out + row // 2 * columns + lanes, tl.load(x + row * columns + lanes))


def atomics_within_a_shard():
    x, start = torch.randn(ROWS, 4), torch.randn(ROWS // 2, 4)
    with expecting(splits=1):
        sum_pairs[(ROWS,)](sharded(x), out := sharded(start), 4)
    assert_close(out, start + x[::2] + x[1::2])


def shards_that_do_not_line_up():
    uneven, wide, x = torch.randn(ROWS + 1, 4), torch.randn(ROWS, DEVICES), torch.randn(ROWS, 6)
    with logged() as messages, expecting(splits=0, moves=True):
        sums = sum_rows(sharded(uneven)), sum_rows(sharded(wide, (None, "data")))
        # Blocks straddle the shards of one, and the other is a view that starts in its second row.
        straddled, shifted = sharded(x), sharded(x)
        over(affine, straddled, straddled, straddled, 2.0, 1.0, block=32)
        over(affine, shifted[1:], shifted[1:], shifted[1:], 2.0, 1.0, block=2)
    assert_close(sums[0], uneven.sum(1))
    assert_close(sums[1], wide.sum(1))
    assert_close(straddled, 2 * x + 1)
    assert_close(shifted, torch.cat([x[:1], 2 * x[1:] + 1]))
    assert any("'row_sum'" in each and "uneven" in each for each in messages), messages


def other_meshes_and_layouts():
    mesh = xs.Mesh([*reversed(range(DEVICES))], (2, DEVICES // 2), ("a", "b"))
    x = torch.randn(2, ROWS, 4)
    rows = x.flatten(0, 1)
    for values, spec in (x[0], ("a", None)), (rows, (("b", "a"), None)), (x, ("a", "b", None)):
        with expecting(splits=1):
            tensor = sharded(values, spec, mesh)
            over(affine, tensor, tensor, tensor, 2.0, 1.0, block=4)
        assert_close(tensor, 2 * values + 1)
    with expecting(splits=1):
        by_columns = sharded(x[0]).t() * 2  # Its second dimension is the outer one in memory.
        over(affine, by_columns, by_columns, by_columns, 2.0, 1.0, block=4)
    assert_close(by_columns, 4 * x[0].t() + 1)
    if DEVICES > 2:
        with expecting(splits=1, moves=None):
            result = sum_rows(sharded(x[0], ("a", "b"), mesh))
        assert_close(result, x[0].sum(1))


def scalars_that_change():
    x = torch.randn(ROWS, 16)
    for scale in (2.0, 3.0, 4.0):
        count, out = counter("TritonSplitLaunches"), torch.empty(ROWS, 16, device="xla")
        over(affine, out, sharded(x), out, scale, 0.0, block=16)
        assert_close(out, x * scale)
        assert counter("TritonSplitLaunches") - count == (scale < 4)  # Then its graph is reused.
    # The graph for a stride in memory must not rest on the value that it was first compiled with.
    for stride in (15, 16, 2, 14):
        out = torch.empty(ROWS, device="xla")
        row_sum[(ROWS,)](sharded(x), out, stride, 8, BLOCK=8)
        assert_close(out, x.as_strided((ROWS, 8), (stride, 1)).sum(1))


def compiled():
    """One graph is called with two shardings."""
    x = torch.randn(ROWS, 8)
    step = torch.compile(lambda x: sum_rows(x * 2) + 1, fullgraph=True)
    with expecting(splits=1):
        results = step(sharded(x)), step(xla(x))
    for result in results:
        assert_close(result, 2 * x.sum(1) + 1)


def beside_shard_map():
    x = torch.randn(ROWS, 4)

    def doubled(shard):
        over(affine, shard, shard, out := torch.empty_like(shard), 2.0, 0.0, block=2)
        return out

    local = torch_xla_triton.shard_map(doubled, MESH, [("data", None)], ("data", None))
    with expecting(splits=2):
        result = sum_rows(local(doubled(sharded(x))))
    assert_close(result, 4 * x.sum(1))


@triton.jit
def add_row_number(x, out, columns: tl.constexpr):
    places = tl.program_id(0) * columns + tl.arange(0, columns)
    tl.store(out + places, tl.load(x + places) + tl.program_id(0))


@torch.library.triton_op("split_launches::numbered", mutates_args=())
def numbered(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(add_row_number)[(len(x),)](x, out, x.shape[1])
    return out


numbered.register_autograd(lambda context, gradient: gradient)


def in_a_loop():
    """Its sharding comes from the loop's carried value."""

    def layer(hidden, weight):
        return numbered((hidden @ weight).tanh()), weight.sum()

    x, weights = torch.randn(ROWS, 4), torch.randn(3, 4, 4)
    with expecting(splits=1):
        result, _ = scan(layer, sharded(x).requires_grad_(), xla(weights).requires_grad_())
    for weight in weights:
        x = (x @ weight).tanh() + torch.arange(ROWS)[:, None]
    assert_close(result, x, atol=1e-4, rtol=1e-4)


@triton.jit
def double_through(table, count: tl.constexpr):
    pointers = tl.load(table).to(tl.pointer_type(tl.float32)) + tl.program_id(0) * count
    lanes = tl.arange(0, count)
    tl.store(pointers + lanes, 2 * tl.load(pointers + lanes))


def table_of_pointers():
    x = torch.randn(ROWS, 4)
    with logged() as messages, expecting(splits=0, moves=True, marker="triton_kernel_batch"):
        tensor = sharded(x)
        double_through[(ROWS,)](xla([tensor.data_ptr()]), 4)
    assert_close(tensor, 2 * x)
    [message] = messages
    assert "'double_through'" in message and "table of pointers" in message


def check_ligers_llama(compile):
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama as llama

    config = llama.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        use_cache=False,
    )
    # The backward pass of RMSNorm has a program for each multiprocessor, each with as many rows.
    programs = torch.cuda.get_device_properties(torch_xla.device()).multi_processor_count
    length = 3 * programs
    tokens, reference = torch.randint(32, (DEVICES, length)), llama.LlamaForCausalLM(config)
    expected = reference(tokens, labels=tokens)
    expected.loss.backward()

    originals = {n: getattr(llama, n) for n in ("apply_rotary_pos_emb", "LlamaMLP", "LlamaRMSNorm")}
    apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)
    model = llama.LlamaForCausalLM(config)
    model.load_state_dict(reference.state_dict())
    forward, batch = torch.compile(model.to("xla"), disable=not compile), sharded(tokens)
    # Each layer has two norms, the rotary embedding and SwiGLU, and there is a last norm.
    with expecting(splits=9):
        actual = forward(batch, labels=batch)
    divides = programs % DEVICES == 0
    with expecting(splits=9 if divides else 4, moves=not divides):
        actual.loss.backward()
    vars(llama).update(originals)
    assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)


def ligers_llama():
    check_ligers_llama(compile=False)


def ligers_llama_compiled():
    check_ligers_llama(compile=True)


run_checks([globals()[name] for name in os.environ["CHECKS"].split()], RANK)
