"""Saving, loading and copying keep values, strides and shared memory, as on the CPU."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch_xla
import torch_xla.core.xla_model as xm

FAMILIES = {
    "whole first": lambda x: [x, x[1], x.t()[1:, ::2], x.detach()],
    "part first": lambda x: [x[1:, 1:], x, x[2].expand(2, 4)],
    "parts only": lambda x: [x[:2], x[1:]],
    "transposed": lambda x: [(y := x.t() * 2), y[1], y.t()],
    "unrelated": lambda x: [x, x * 2, x[:0], x.sum()],
    "float8": lambda x: [(y := x.to(torch.float8_e4m3fn)), y[1:]],
}


def reloaded(value, *, old_format=False, save=torch.save, **options):
    file = io.BytesIO()
    save(value, file, **{"_use_new_zipfile_serialization": False} if old_format else {})
    file.seek(0)
    return torch.load(file, **options)


WAYS = {
    "deepcopy": ("xla", "xla", copy.deepcopy),
    "load": ("xla", "xla", reloaded),
    "load, old format": ("xla", "xla", lambda x: reloaded(x, old_format=True)),
    "load, mapped to xla": ("xla", "xla", lambda x: reloaded(x, map_location="xla")),
    "load, mapped to the cpu": ("xla", "cpu", lambda x: reloaded(x, map_location="cpu")),
    "load, left on the cpu": ("xla", "cpu", lambda x: reloaded(x, map_location=lambda s, _: s)),
    "load, left to the default": (
        "xla",
        "xla",
        lambda x: reloaded(x, map_location=lambda *_: None),
    ),
    "xm.save": ("xla", "cpu", lambda x: reloaded(x, save=xm.save)),
    "from the cpu": ("cpu", "xla", lambda x: reloaded(x, map_location=torch_xla.device())),
    "from the cpu, by name": ("cpu", "xla", lambda x: reloaded(x, map_location={"cpu": "xla:0"})),
}


def assert_same(tensors, expected):
    for tensor, reference in zip(tensors, expected, strict=True):
        assert tensor.dtype == reference.dtype
        assert torch.equal(tensor.cpu().float(), reference.float())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", FAMILIES)
def test_copies_share_memory_as_their_originals_did(family, way):
    if (family, way) == ("float8", "load, old format"):
        pytest.skip("PyTorch cannot load that on any device")
    source, destination, duplicate = WAYS[way]
    x = torch.randn(3, 4)
    originals, before = FAMILIES[family](x.to(source, copy=True)), FAMILIES[family](x)
    copies, expected = duplicate(originals), reloaded(before)

    assert {tensor.device.type for tensor in copies} == {destination}
    for tensor, reference in zip(copies, expected, strict=True):
        if tensor.numel():
            assert tensor.stride() == reference.stride()
            assert tensor.storage_offset() == reference.storage_offset()
    assert_same(copies, expected)
    new = torch.randn(expected[0].shape).to(expected[0].dtype)
    for tensors in (copies, expected):
        tensors[0].copy_(new)
    torch_xla.sync()
    assert_same(copies, expected)
    assert_same(originals, before)


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_a_shallow_copy_is_set_to_the_same_memory(device):
    x = torch.randn(3, 4).to(device)
    x.label = "x"
    twin = copy.copy(x)
    assert twin is not x and twin.label == "x" and twin.is_set_to(x)
    assert not any(twin.is_set_to(other) for other in (x.clone(), x[1:], x.t()))
    twin.zero_()
    assert not x.any()


def test_each_save_reads_the_tensor_again():
    x = torch.randn(4).to("xla")
    first = reloaded(x)
    x.mul_(2)
    assert_same([reloaded(x), pickle.loads(pickle.dumps(x))], [first.cpu() * 2] * 2)


def test_a_deep_copy_keeps_its_gradient_and_attributes():
    x = torch.randn(3, 4).to("xla")[:, 1:].requires_grad_()
    x.label = "x"
    (x * x).sum().backward()
    twin = copy.deepcopy(x)
    (twin * 3).sum().backward()
    assert twin.label == "x"
    torch.testing.assert_close(twin.grad.cpu(), x.detach().cpu() * 2 + 3)


def test_training_resumes_from_a_checkpoint_that_is_mapped_to_xla():
    def start(device):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4).to(device)
        return model, torch.optim.AdamW(model.parameters(), 0.1)

    def train(model, optimizer):
        for _ in range(2):
            model(x.to(model.weight.device)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()

    x = torch.randn(5, 4)
    reference, resumed = start("cpu"), start("xla")
    train(*reference)
    states = reloaded([part.state_dict() for part in reference], map_location="xla")
    for part, state in zip(resumed, states, strict=True):
        part.load_state_dict(state)
    train(*reference)
    train(*resumed)
    torch.testing.assert_close(resumed[0].weight.cpu(), reference[0].weight, atol=2e-3, rtol=0)


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_a_parameter_loads_as_one(device):
    weight = torch.nn.Parameter(torch.randn(3, 4).to(device))
    loaded = reloaded(weight, map_location="xla")
    assert isinstance(loaded, torch.nn.Parameter) and loaded.is_xla and loaded.requires_grad
    assert_same([loaded], [weight.cpu()])


@pytest.mark.parametrize(("device", "location"), [("cpu", "xla"), ("xla", None), ("xla", "xla")])
def test_the_old_format_whose_values_come_after_its_tensors(device, location):
    x = torch.randn(3, 4)
    saved = [torch.nn.Parameter(x.to(device)), x.to(device).t()[1:], x.to(device).requires_grad_()]
    loaded = reloaded(saved, old_format=True, map_location=location)
    assert all(tensor.is_xla for tensor in loaded)
    assert_same(loaded, [x, x.t()[1:], x])


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: reloaded(x, weights_only=False),
        lambda x: reloaded(x, save=xm.save, weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save", "xm.save"],
)
def test_classes_attributes_and_flags_are_kept(duplicate):
    x = torch.randn(3, 4)
    originals = [x.to("xla"), x.to("xla").as_subclass(Tagged)]
    for tensor in originals:
        tensor.requires_grad_().note = ["kept"]
    for tensor, original in zip(duplicate(originals), originals, strict=True):
        assert type(tensor) is type(original) and tensor.requires_grad and tensor.is_leaf
        assert tensor.note == original.note and tensor.note is not original.note
        assert tensor.tolist() == x.tolist()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_where_pytorch_sees_a_gpu(tmp_path, monkeypatch):
    expected, loaded = torch.randn(3, 4), {"weight": torch.zeros(3, 4, device="xla")}
    with monkeypatch.context() as patches:
        patches.setattr(torch.cuda, "is_available", lambda: True)
        dcp.save({"weight": expected.to("xla") * 2}, checkpoint_id=tmp_path)
    dcp.load(loaded, checkpoint_id=tmp_path)
    torch.testing.assert_close(loaded["weight"].cpu(), expected * 2)
