"""Seeding, saving and restoring XLA's random state, as on CUDA."""

import functools
import io
import json
import threading

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
from support import assert_equal, compilations, counter, xla
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_xla._dynamo import dynamo_bridge
from torch_xla.experimental.scan import scan

from torch_xla_triton import replay


def draw():
    return torch.rand(4, device="xla").tolist()


def of_every_kind(x):
    y = torch.empty_like(x)
    return [
        *(torch.randn_like(x), x.bernoulli(), F.dropout(x), F.rrelu(-x, training=True)),
        *(y.clone().cauchy_(), y.clone().geometric_(0.1), y.clone().log_normal_()),
        *(x.multinomial(9), x.multinomial(9, True), torch.randperm(len(x), device=x.device)),
    ]


def test_the_bits_are_those_of_splitmix64():
    def outputs(state):
        while True:
            word = state = (state + 0x9E3779B97F4A7C15) % 2**64
            word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
            yield word ^ word >> 31

    torch.manual_seed(2**64 - 5)
    for seed, low in zip(outputs(2**64 - 5), (7, -(2**62), -(2**63)), strict=False):
        words, count = outputs(seed), 2**63 - 1 - low
        expected = [low + ((next(words) << 64 | next(words)) * count >> 128) for _ in range(50)]
        assert torch.randint(low, 2**63 - 1, (50,), device="xla").tolist() == expected


def test_the_sequence_does_not_depend_on_syncs_or_reads():
    def sequence(between):
        torch.manual_seed(3)
        values = []
        for _ in range(4):
            values.append(torch.randint(1 << 40, (4,), device="xla"))
            between(values[-1])
        return torch.stack(values).tolist()

    whole = sequence(lambda x: None)
    assert whole == sequence(lambda x: torch_xla.sync()) == sequence(torch.Tensor.cpu)
    with torch_xla.experimental.eager_mode_context(True):
        assert whole == sequence(lambda x: None)
    assert len({number for row in whole for number in row}) == 16


@pytest.mark.parametrize(
    "function", [lambda x: torch.rand_like(x), F.dropout], ids=["rand", "drop"]
)
def test_draws_are_independent_of_each_other_and_of_other_seeds(function):
    ones, rows = torch.ones(1 << 16, device="xla"), []
    for seed in range(3):
        torch.manual_seed(seed)
        for _ in range(3):
            rows += [function(ones), function(ones)]
            torch_xla.sync()
    rows = torch.stack([row.cpu() for row in rows])
    rows = torch.cat([rows, rows.roll(1, 1), rows.roll(256, 1)])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 5 / 256


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


STATES = {
    "cuda": (torch.cuda.get_rng_state, torch.cuda.set_rng_state),
    "cloned": (lambda: torch.cuda.get_rng_state(0).clone(), torch.cuda.random.set_rng_state),
    "all": (torch.cuda.random.get_rng_state_all, torch.cuda.set_rng_state_all),
    "torch.xla": (lambda: torch.xla.get_rng_state(), lambda state: torch.xla.set_rng_state(state)),
    "xm": (xm.get_rng_state, xm.set_rng_state),
}


@pytest.mark.parametrize("name", STATES)
def test_a_state_saved_in_the_middle_of_a_step_repeats(name):
    get, restore = STATES[name]
    pending = torch.rand(4, device="xla")
    state = saved_and_loaded(get())
    first = torch.rand(4, device="xla")
    torch_xla.sync()
    second = draw()
    restore(state)
    assert [draw(), draw()] == [first.tolist(), second] and pending.tolist() != first.tolist()


def test_every_kind_of_draw_follows_xlas_state_and_not_the_cpus():
    def values():
        torch.cuda.manual_seed(1)
        x = torch.full((40,), 0.5, device="xla")
        by_rejection = (
            torch.poisson(x),
            torch.distributions.Beta(x, x).sample(),
            torch.binomial(x * 8, x),
        )
        complex_ones = torch.randn(9, dtype=torch.complex64, device="xla")
        return [value.tolist() for value in (*of_every_kind(x), *by_rejection, complex_ones)]

    before = torch.get_rng_state()
    first = values()
    assert torch.get_rng_state().equal(before)
    torch.rand(3)
    assert values() == first


def test_cudas_functions_seed_xla():
    torch.manual_seed(7)
    expected = draw()
    for seed in torch.cuda.manual_seed, torch.cuda.random.manual_seed_all, torch_xla.manual_seed:
        seed(7)
        assert draw() == expected
    assert torch.xla.initial_seed() == 7
    for reseed in torch.seed, torch.cuda.seed, torch.cuda.seed_all:
        torch.manual_seed(7)
        reseed()
        assert draw() != expected


@pytest.mark.host
def test_each_device_has_its_own_state():
    torch.manual_seed(7)
    first, second = draw(), draw()
    assert torch.rand(4, device="xla:1").tolist() == first
    torch.cuda.manual_seed(8)
    assert torch.rand(4, device="xla:1").tolist() == second


@pytest.mark.parametrize(
    "options", [{}, {"devices": [0]}, {"devices": ["xla:0"]}, {"device_type": "xla"}], ids=str
)
@pytest.mark.filterwarnings("ignore:.*available devices")
def test_fork_rng(options):
    with torch.random.fork_rng(**options):
        inside = draw()
        torch_xla.sync()
        torch.manual_seed(99)
    assert draw() == inside


def test_earlier_states_load():
    xm.set_rng_state(2**64 - 3)
    expected = draw()
    torch.xla.set_rng_state(torch.tensor([253] + [255] * 7, dtype=torch.uint8))
    assert draw() == expected
    with pytest.raises(RuntimeError, match="8, 16 or 24 bytes"):
        torch.xla.set_rng_state(torch.get_rng_state())


@pytest.mark.parametrize("end", [torch.Tensor.tolist, lambda x: torch_xla.sync()])
def test_new_steps_and_parameters_compile_nothing(end, clean_graph):
    for step in range(4):
        before = compilations()
        x = torch.empty(5, device="xla").normal_(step + 2.5, step + 7.0)
        end(total := F.dropout(x) + torch.randint(step + 20, (5,), device="xla"))
        del x, total
    assert compilations() == before


@pytest.mark.parametrize("wrap", [torch.compile, replay], ids=["compile", "replay"])
def test_a_captured_step_draws_what_the_plain_one_draws(wrap, fresh_compiler):
    def run(step):
        torch.manual_seed(4)
        x = torch.full((40,), 0.5, device="xla")
        steps = [(torch.rand(2, device="xla"), *step(x)) for _ in range(4)]
        torch_xla.sync()
        return [[value.cpu() for value in values] for values in steps]

    torch.testing.assert_close(run(wrap(of_every_kind)), run(of_every_kind))


def test_a_compiled_draw_by_rejection(fresh_compiler):
    def step(x):
        return torch.rand_like(x), torch._standard_gamma(x), torch.rand_like(x)

    x, results = xla([50.0] * 9), []
    for function in step, torch.compile(step):
        torch.manual_seed(4)
        results.append([value.tolist() for value in function(x)])
    assert results[0] == results[1]


def test_replay_runs_checkpointed_dropout_and_follows_a_seed_inside_the_step(clean_graph):
    x = torch.ones(64, device="xla", requires_grad=True)

    def step():
        y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)
        return torch.autograd.grad(y.sum(), x)[0]

    def seeded():
        with torch.random.fork_rng([0]):
            torch.cuda.manual_seed(0)
            return torch.rand(4, device="xla")

    expected, before = [step().tolist() for _ in range(4)], counter("TritonReplays")
    step, seeded = replay(step), replay(seeded)
    torch.manual_seed(0)
    assert [step().tolist() for _ in range(4)] == expected
    assert counter("TritonReplays") == before + 2
    torch.manual_seed(0)
    first = [seeded().tolist() for _ in range(3)]
    assert first == [draw()] * 3 == [seeded().tolist()] * 3


def test_torch_xlas_dynamo_bridge_draws_anew_and_repeats_its_first_call(fresh_compiler):
    def backend(graph, examples):
        extract = functools.cache(lambda: dynamo_bridge.extract_compiled_graph(graph, [x]))
        return lambda *args: extract()(*args)

    noisy, x = torch.compile(lambda x: x + torch.rand_like(x), backend=backend), xla([0.0] * 4)
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append([*noisy(x).tolist(), *noisy(x).tolist(), *draw()])
    assert runs[0] == runs[1] and len(set(runs[0])) == 12


def test_each_round_of_scan_draws_anew():
    start = torch.rand(4, device="xla", requires_grad=True)
    rows = torch.zeros(3, 4, device="xla", requires_grad=True)
    end, noise = scan(lambda kept, row: (kept * 1, row + torch.rand_like(row)), start, rows)
    assert_equal(end, start)
    assert len({*noise.flatten().tolist(), *start.tolist(), *draw()}) == 20


def test_threads_never_get_the_same_numbers():
    seen = []
    threads = [
        threading.Thread(target=lambda: seen.extend(tuple(draw()) for _ in range(10)))
        for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.manual_seed(0)
    assert sorted(seen) == sorted(tuple(draw()) for _ in range(20))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loaders_worker_seeds_itself_while_a_draw_is_pending():
    expected = draw(), draw()
    torch.manual_seed(0)
    pending = torch.rand(4, device="xla")
    assert [int(n) for n in torch.utils.data.DataLoader([3, 4], num_workers=1)] == [3, 4]
    assert (pending.tolist(), draw()) == expected


@pytest.mark.host  # A process cannot fork once it has found the GPU.
def test_processes_with_no_seed_differ(run_program):
    process = run_program(
        """
        import os, torch, torch_xla, torch_xla_triton
        torch_xla_triton.init()
        with torch.random.fork_rng():
            torch.manual_seed(5)
        assert not torch_xla._XLAC._xla_runtime_is_initialized()
        if os.fork():
            os.wait()
        with torch.random.fork_rng():
            first = torch.rand(4, device="xla").tolist()
        assert first == torch.rand(4, device="xla").tolist()
        print(first, flush=True)
        """
    )
    child, parent = map(json.loads, process.stdout.splitlines())
    torch.manual_seed(5)
    assert len({*child, *parent, *draw()}) == 12


@pytest.mark.sweep
def test_under_spmd_processes_agree_and_shards_differ(run_program):
    process = run_program(
        """
        import torch, torch_xla, torch_xla_triton
        import torch_xla.distributed.spmd as xs
        torch_xla_triton.init()
        with torch.random.fork_rng():
            torch_xla.runtime.use_spmd()
        mesh = xs.get_1d_mesh("rows")
        x = torch.ones(4, 64).to("xla")
        xs.mark_sharding(x, mesh, ("rows", None))
        torch_xla.runtime.process_count = lambda: 2
        y = torch.nn.functional.dropout(x) + torch.rand_like(x)
        torch_xla.sync()
        print(y.tolist())
        """,
        PJRT_DEVICE="HOST",
    )
    x = torch.ones(4, 64, device="xla")
    assert_equal(F.dropout(x) + torch.rand_like(x), json.loads(process.stdout))
