"""What scripts for one GPU do. It ends with an error, whose report is checked too."""

import argparse
import io
import sys
import types
import zipfile

import cuda_model
import torch
from cuda_model import is_on_xla
from torch.utils.data import DataLoader, TensorDataset

print(sys.argv[1:], __name__, __spec__, sys.modules["__main__"].__file__ == __file__, sys.path[0])


def check_names():
    assert torch.cuda.is_available() and torch.accelerator.is_available()
    torch.cuda.set_device(0)
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.set_defaults(device="cuda")
    x, where = torch.randn(3), ["cuda", torch.float16]
    moved = [
        x.cuda(),
        x.to(parser.parse_args([]).device),
        x.pin_memory().to("cuda:0", non_blocking=True),
        x.to(torch.accelerator.current_accelerator()),
        x.to(torch.cuda.current_device()),
        x.type(torch.cuda.FloatTensor),
        torch.cuda.FloatTensor(x.tolist()),
        torch.empty(3, pin_memory=True).copy_(x).cuda(),
    ]
    assert is_on_xla(*moved, x.to(*where), cuda_model.Scaled(2, 2, "cuda").weight)
    assert all(torch.equal(each.cpu(), x) for each in moved)
    assert isinstance(moved[0], torch.cuda.FloatTensor) and moved[0].device.type == "cuda"
    assert types.SimpleNamespace(device="cuda").device == parser.get_default("device") == "cuda"


def check_loading():
    x, file, from_cuda = torch.randn(3), io.BytesIO(), io.BytesIO()
    torch.save(x, file)
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(from_cuda, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    torch.save(x.cuda(), own := io.BytesIO())
    for saved in file, from_cuda, own:
        places = ["cuda", torch.device("cuda:0"), lambda memory, _: memory.cuda()]
        for place in places + [None] * (saved is not file):
            loaded = torch.load(io.BytesIO(saved.getvalue()), place)
            assert is_on_xla(loaded) and torch.equal(loaded.cpu(), x)
        assert torch.load(io.BytesIO(saved.getvalue()), map_location="cpu").is_cpu


def train(device, wrap=lambda model: model):
    model = wrap(cuda_model.make(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    scaler = torch.amp.GradScaler(device)
    loader = DataLoader(
        TensorDataset(*cuda_model.data()), 4, num_workers=1, pin_memory=device == "cuda"
    )
    losses = []
    for inputs, labels in loader:
        loss = (model(inputs.to(device)) - labels.to(device)).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


def check_training():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.testing.assert_close(train("cuda", torch.compile), train("cpu"), rtol=1e-4, atol=1e-5)
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0 and torch.cuda.max_memory_allocated() > 0

    inputs, _ = cuda_model.data()
    result = torch.nn.DataParallel(cuda_model.make("cpu"))(inputs)
    assert is_on_xla(result)
    torch.testing.assert_close(result.cpu(), cuda_model.make("cpu")(inputs))
    with torch.autocast("cuda", torch.bfloat16):
        assert cuda_model.make("cuda")(inputs.cuda()).dtype == torch.bfloat16


check_names()
check_loading()
check_training()
raise KeyError("the end")
