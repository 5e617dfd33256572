"""Threads, forked processes and the end of a process."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import support
import torch
import torch_xla
import torch_xla.debug.metrics as metrics

import torch_xla_triton

ROUNDS = 60


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def at_once(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in map(pool.submit, functions)]


@pytest.mark.parametrize("compiles", [False, True])
def test_threads_that_serve_one_model_get_their_own_values(compiles, clean_graph):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)).requires_grad_(False)
    inputs = torch.randn(3, ROUNDS, 4, 8)
    expected = 2 * model(inputs) + 1
    model.to("xla")
    model = torch.compile(model) if compiles else model
    torch_xla.sync()

    def serve(requests):
        answers = []
        for x in requests:
            y = model(x.to("xla"))
            support.add[(1,)](y, y, y, y.numel(), 32)
            y += 1
            torch_xla.sync()
            answers.append(y.cpu())
        return torch.stack(answers)

    metrics.clear_counters()
    answers = at_once(*(lambda requests=requests: serve(requests) for requests in inputs))
    torch.testing.assert_close(torch.stack(answers), expected, atol=1e-4, rtol=1e-4)
    # Only a thread that has not run a graph yet is cut short by the others.
    assert (metrics.counter_value("UncachedCompile") or 0) <= 12


@pytest.mark.parametrize("replays", [False, True])
def test_a_logger_reads_snapshots_while_another_thread_trains(replays):
    start = torch.randint(100, (4, 8)).float()
    weight = torch.nn.Parameter(start.to("xla"))
    optimizer = torch.optim.SGD([weight], 1.0)

    def step():
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def train():
        run = torch_xla_triton.replay(step) if replays else step
        for _ in range(ROUNDS):
            run()
            torch_xla.sync()

    def log():
        copies = (weight.detach().clone, lambda: weight.data[1:], lambda: weight.t().t() + 0)
        return [copies[index % 3]().cpu()[-3:] for index in range(3 * ROUNDS)]

    _, snapshots = at_once(train, log)
    steps = start[1:] - torch.stack(snapshots)
    assert torch.equal(steps, steps[:, :1, :1].expand_as(steps))
    assert (steps[:, 0, 0].diff() >= 0).all()
    assert torch.equal(weight.cpu(), start - ROUNDS)


def test_a_sync_computes_the_tensors_of_a_thread_that_runs_nothing():
    values = torch.randn(8)
    with ThreadPoolExecutor(1) as pool:
        doubled = pool.submit(lambda: values.to("xla") * 2).result()
        torch_xla.sync()
    assert torch_xla._XLAC._check_tensor_need_materialization([doubled]) == [False]
    torch.testing.assert_close(doubled.cpu(), values * 2)


@pytest.mark.host
@pytest.mark.parametrize(
    "attempt", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(1, 8))]
)
def test_an_end_during_a_sharded_launch(run_program, attempt):
    run_program(
        """
        import torch, torch_xla, torch_xla_triton
        import torch_xla.distributed.spmd as xs
        import support
        torch_xla_triton.init()
        torch_xla.runtime.use_spmd()
        x = torch.randn(8, 16).to("xla")
        xs.mark_sharding(x, xs.Mesh([0, 1, 2, 3], (4,)), (0, None))
        support.over(support.add, x, x, x, x, block=8)
        torch_xla.sync()
        """,
        CPU_NUM_DEVICES=4,
    )


def test_forks_and_a_busy_end(run_program):
    run_program(
        """
        import os, sys, threading
        import pytest, torch, torch_xla, torch_xla_triton
        from torch.utils.data import DataLoader, TensorDataset
        import support
        torch_xla_triton.init()

        values = torch.randn(8, 4)
        on_xla = values.to("xla") * 2
        torch_xla.sync()
        if not (child := os.fork()):
            with pytest.raises(RuntimeError, match="forked"):
                torch.ones(2, device="xla")
            del on_xla
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0

        with pytest.raises(RuntimeError, match="Keep a DataLoader's data set on the CPU"):
            list(DataLoader(TensorDataset(on_xla), 4, num_workers=1))
        [[batch]] = DataLoader(TensorDataset(values), 8, num_workers=1)
        assert torch.equal(batch.to("xla") * 2, on_xla)

        def serve():
            while True:
                y = on_xla + 1
                support.add[(1,)](y, y, y, y.numel(), 32)
                y.cpu()
                has_served.set()

        has_served = threading.Event()
        threading.Thread(target=serve, daemon=True).start()
        has_served.wait()
        support.add[(1,)](on_xla, on_xla, on_xla, on_xla.numel(), 32)
        torch_xla.sync()
        """
    )
