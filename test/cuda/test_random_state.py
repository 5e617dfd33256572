"""`torch.cuda`'s random state, where torch has a CUDA device beside XLA's."""

import io
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch._dynamo.utils import preserve_rng_state
from torch._subclasses import FakeTensorMode

HAS_CUDA = torch.cuda.is_available()


class PretendedGenerator:
    """Like CUDA's, it has a seed and an offset, and takes no other size of state."""

    def __init__(self):
        self.state = torch.randint(256, (16,), dtype=torch.uint8)

    def get_state(self):
        return self.state

    def set_state(self, state):
        assert state.numel() in (8, 16)
        self.state = state


def pretend_gpus(monkeypatch, count):
    """As with real ones, there are no generators until CUDA starts, and calls wait for that."""
    generators, waiting = [], []

    def start():
        if not generators:
            generators.extend(PretendedGenerator() for _ in range(count))
        while waiting:
            waiting.pop(0)()

    def when_started(call, **options):
        waiting.append(call)
        if generators:
            start()

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda.random, "_lazy_init", start)
    monkeypatch.setattr(torch.cuda.random, "_lazy_call", when_started)
    monkeypatch.setattr(torch.cuda.random, "is_initialized", lambda: bool(generators))
    monkeypatch.setattr(torch.cuda.random, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda.random, "device_count", lambda: count)


@pytest.fixture(autouse=True)
def a_cuda_device(monkeypatch):
    if not HAS_CUDA:
        pretend_gpus(monkeypatch, 1)


def on_xla():
    return torch.rand(4, device="xla").tolist()


def on_cuda():
    if HAS_CUDA:
        return torch.rand(4, device="cuda").tolist()
    generator = torch.cuda.default_generators[0]
    generator.state = generator.state + 1
    return generator.state.tolist()


def loaded_onto_xla(state, folder):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="xla").cpu()


def loaded_in_place(state, folder):
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # That needs a real GPU.
    dcp.save({"state": state}, storage_writer=writer, no_dist=True)
    on_xla()
    dcp.load(loaded := {"state": torch.cuda.get_rng_state()}, checkpoint_id=folder, no_dist=True)
    return loaded["state"]


COPIES = {
    "clone": lambda state, folder: state.clone(),
    "list": lambda state, folder: torch.ByteTensor(json.loads(json.dumps(state.tolist()))),
    "map_location": loaded_onto_xla,
    "distributed checkpoint": loaded_in_place,
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_any_copy_of_a_state_repeats_both_devices_draws(name, tmp_path):
    state = torch.cuda.get_rng_state(0)
    expected = on_xla(), on_xla()
    # CUDA has not drawn, so only XLA's bytes tell this state from the first.
    later = torch.cuda.get_rng_state()
    afterwards = on_cuda(), on_xla()
    torch.cuda.set_rng_state(COPIES[name](state, tmp_path / "first"))
    assert (on_xla(), on_xla()) == expected
    torch.cuda.set_rng_state(COPIES[name](later, tmp_path / "later"), 0)
    assert (on_cuda(), on_xla()) == afterwards


def test_cudas_own_state_leaves_xlas_alone():
    state = torch.cuda.get_rng_state()
    assert state[:16].equal(torch.cuda.default_generators[0].get_state())
    expected = on_cuda(), on_xla(), on_xla()
    torch.cuda.set_rng_state(state)
    on_cuda(), on_xla()
    torch.cuda.set_rng_state(state[:16])
    assert (on_cuda(), on_xla()) == (expected[0], expected[2])


def test_xla_takes_its_part_of_the_state():
    state = torch.cuda.get_rng_state()
    expected = on_xla()
    torch.xla.set_rng_state(state)
    assert on_xla() == expected


def test_the_compiler_saves_and_restores_it_among_fake_tensors():
    state = torch.cuda.get_rng_state()
    with preserve_rng_state():
        expected = on_xla()
        with FakeTensorMode(), preserve_rng_state():
            assert torch.cuda.get_rng_state().tolist() != state.tolist()
    assert on_xla() == expected


@pytest.mark.host
def test_several_devices_are_restored_before_xla_starts(run_program):
    run_program("""
        import pytest, torch, torch_xla_triton
        from cuda.test_random_state import pretend_gpus

        torch_xla_triton.init()
        pretend_gpus(pytest.MonkeyPatch(), 2)
        states = torch.randint(256, (2, 24), dtype=torch.uint8)
        torch.cuda.set_rng_state_all(iter(states))
        assert torch.stack(torch.cuda.get_rng_state_all()).equal(states)
        """)
