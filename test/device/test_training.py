"""What a training loop needs of PyTorch around its operators."""

import pytest
import torch
import torch_xla
from support import assert_close, assert_equal, pending_hlo, xla
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[1].again = model[0].weight
    return model


def test_moving_a_module_keeps_its_parameters():
    model = tied_model()
    weight, values, seen = model[0].weight, model[0].weight.detach().clone(), []
    weight.grad, weight.note = torch.ones(5, 3), "kept"
    weight.register_hook(seen.append)
    for device in "xla", "cpu", "xla":
        assert list(model.to(device).parameters()) == [weight]
        assert model[1].again is weight and weight.device.type == weight.grad.device.type == device
    assert_equal(weight, values)
    (2 * weight).sum().backward()
    assert_equal(weight.grad, torch.full((5, 3), 3.0))
    assert weight.note == "kept" and len(seen) == 1


def test_an_optimizer_made_before_the_move_still_trains():
    model = tied_model()
    optimizer, before = torch.optim.SGD(model.parameters(), 0.5), model[0].weight.detach().clone()
    model.to("xla")[0].weight.sum().backward()
    optimizer.step()
    assert_close(model[1].weight, before - 0.5)


def test_a_snapshot_outlives_a_step():
    model, best = nn.Linear(3, 3).to("xla"), nn.Linear(3, 3).to("xla")
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.5), model.weight.detach().cpu()
    best.load_state_dict(model.state_dict())
    model.weight.sum().backward()
    optimizer.step()
    torch_xla.sync()
    assert_equal(best.weight, expected)


@pytest.mark.parametrize("updated", [0, 1])
def test_a_copy_and_its_original_outlive_each_others_updates(updated):
    values = torch.randn(5)
    pair = [original := values.to("xla"), torch.empty_like(original).copy_(original)]
    for _ in range(2):
        torch_xla.sync()
        pair[updated] += 1
    torch_xla.sync()
    assert_equal(pair[1 - updated], values)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("sync_between", [False, True])
def test_checkpointing_draws_the_same_mask_again(use_reentrant, sync_between):
    x = torch.ones(200, device="xla", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=use_reentrant)
    if sync_between:
        torch_xla.sync()
    y.sum().backward()
    assert "opt-barrier" in pending_hlo(x.grad)
    assert set(y.tolist()) == {0, 2}
    assert_equal(x.grad, 2 * y)


def test_dropout():
    x = (torch.rand(200, 300) + 1).to("xla").requires_grad_()
    y = F.dropout(x, 0.25)
    y.backward(x.detach())
    kept = y.cpu() != 0
    assert_close(y, x.cpu() * kept / 0.75)
    assert_close(x.grad, y)
    centred = kept.double() - 0.75
    assert centred.mean().abs() < 0.01
    for neighbour in centred.roll(1, 0), centred.roll(1, 1), F.dropout(x, 0.25).cpu() != 0:
        assert (centred * neighbour).mean().abs() < 0.005
    assert_close(torch.native_dropout(x, 0.25, True)[0].max(), x.max() / 0.75, atol=0.01, rtol=0)


def test_manual_seed_reaches_xla():
    draws = []
    for seed in 5, 6, 5:
        torch.manual_seed(seed)
        draws.append(torch.rand(4, device="xla").tolist())
    assert draws[0] == draws[2] != draws[1]


@pytest.mark.parametrize(
    "make", [lambda: torch.Generator("xla"), lambda: torch.Generator(device=torch_xla.device())]
)
def test_a_generator_for_xla_follows_its_own_seed(make):
    def draw(generator):
        return torch.stack(
            [
                torch.randn(9, device="xla", generator=generator),
                torch.rand(9, device="xla", generator=generator),
                torch.randint(99, (9,), device="xla", generator=generator),
                torch.randperm(9, device="xla", generator=generator),
                torch.ones(99, device="xla").multinomial(9, generator=generator),
            ]
        ).cpu()

    first, other, again = (draw(make().manual_seed(seed)) for seed in (5, 6, 5))
    assert torch.equal(first, again) and (first != other).any(1).all()


def test_a_seed_and_a_backward_pass_before_the_first_xla_tensor(run_program):
    process = run_program(
        """
        import torch, torch_xla, torch_xla_triton
        torch_xla_triton.init()
        torch.manual_seed(5)
        assert not torch_xla._XLAC._xla_runtime_is_initialized()
        torch.ones(1, requires_grad=True).sum().backward()
        x = torch.rand(4, device="xla", requires_grad=True)
        (x * x).sum().backward()
        print((x.grad / 2).tolist())
        """
    )
    torch.manual_seed(5)
    assert process.stdout.strip() == str(torch.rand(4, device="xla").tolist())


HALF, FULL = torch.bfloat16, torch.float32
# What each gives on CUDA, for a bfloat16 image.
AUTOCAST = {
    "layer_norm": (lambda x: F.layer_norm(x, (4,)), FULL),
    "sum": (torch.sum, FULL),
    "sum into a dtype": (lambda x: x.sum(dtype=HALF), HALF),
    "exp": (torch.exp, FULL),
    "relu": (lambda x: x.float().relu(), FULL),
    "batch_norm": (lambda x: nn.BatchNorm2d(2).to("xla")(x), HALF),
    "max_pool2d": (lambda x: F.max_pool2d(x.float(), 2), FULL),
    "mv": (lambda x: torch.mv(x[0, 0].float(), x[0, 0, 0]), HALF),
    "addcmul": (lambda x: torch.addcmul(x, x, x.float()), FULL),
    "attention": (lambda x: F.scaled_dot_product_attention(x.float(), x.float(), x), HALF),
}


@pytest.mark.parametrize("name", AUTOCAST)
def test_autocast_follows_cudas_lists(name):
    function, dtype = AUTOCAST[name]
    x = torch.randn(3, 2, 4, 4).to(HALF).to("xla")
    with torch.autocast("xla", HALF):
        actual = function(x)
    assert actual.dtype == dtype
    assert_close(actual, function(x.float()), atol=0.05, rtol=0.02)


def test_cudas_autocast_applies_too():
    x = torch.randn(3, 3, device="xla")
    with torch.autocast("cuda", torch.float16):
        with torch.autocast("cuda", enabled=False):
            assert (x @ x).dtype == FULL
        assert (x @ x).dtype == torch.float16
    assert (x @ x).dtype == FULL


@pytest.mark.parametrize("kind", ["plain", "fused", "use_zero_grad", "syncfree"])
def test_grad_scaler_skips_an_overflow(kind):
    import torch_xla.amp.syncfree

    weight = nn.Parameter(xla([1.0, 2.0]))
    if kind == "syncfree":
        optimizer = torch_xla.amp.syncfree.SGD([weight], lr=0.25)
    else:
        optimizer = torch.optim.SGD([weight], lr=0.25, fused=kind == "fused")
    scaler = torch_xla.amp.GradScaler(init_scale=8, use_zero_grad=kind == "use_zero_grad")
    for factor in 1.0, torch.inf, 2.0:
        optimizer.zero_grad()
        scaler.scale((weight * xla([1.0, factor])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        torch_xla.sync()
    assert (weight.tolist(), scaler.get_scale()) == ([0.5, 1.25], 4)
