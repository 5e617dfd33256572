"""The quick walk of a snapshot, which is in C++, must notice what the detailed one does."""

import operator

import pytest
import torch

from torch_xla_triton.steps.watching import Snapshot


class Layer:
    def __init__(self):
        self.scale, self.rate, self.hooks = 1, 0.0, {}
        self.options = {"sizes": [2, (3, 4)]}
        self.weight = torch.nn.Parameter(torch.randn(2, 3).to("xla"))


class OtherLayer(Layer):
    pass


def reads_a_tag(layer):
    return layer.weight.tag


CHANGES = {
    "an int to a bool": lambda layer: setattr(layer, "scale", True),
    "an int to a float": lambda layer: setattr(layer, "scale", 1.0),
    "the sign of a zero": lambda layer: setattr(layer, "rate", -0.0),
    "a new attribute": lambda layer: setattr(layer, "extra", None),
    "a new key": lambda layer: layer.hooks.update(first=1),
    "a key that is no string": lambda layer: layer.options.update({1: 2}),
    "a nested item": lambda layer: operator.setitem(layer.options["sizes"], 1, (3, 5)),
    "a tuple to a list": lambda layer: operator.setitem(layer.options["sizes"], 1, [3, 4]),
    "the class": lambda layer: setattr(layer, "__class__", OtherLayer),
    "another tensor": lambda layer: setattr(layer, "weight", Layer().weight),
    "a tensor's data": lambda layer: setattr(layer.weight, "data", torch.randn(2, 3).to("xla")),
    "requires_grad": lambda layer: layer.weight.requires_grad_(False),
    "a tensor's hook": lambda layer: layer.weight.register_hook(torch.neg),
    "a tensor's attribute": lambda layer: setattr(layer.weight, "tag", 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change):
    # Python walks the first object of a class, and C++ the later ones.
    layers = [Layer(), Layer()]
    roots = {"step": reads_a_tag, "layers": layers}
    quick, detailed = Snapshot(roots).facts, Snapshot(roots, detailed=True)
    layers[1].weight.detach().add_(1)
    assert Snapshot(roots).facts == quick

    CHANGES[change](layers[1])
    assert Snapshot(roots).facts != quick
    assert detailed.differences(Snapshot(roots, detailed=True))
