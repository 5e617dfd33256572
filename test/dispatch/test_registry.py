"""The registry of operators' layers: their order, their places and their causes."""

import collections
import re

import pytest
import torch

import torch_xla_triton
from torch_xla_triton import dispatch
from torch_xla_triton.dispatch import Stage, registry

DECLARED = [
    (name, stage, declaration.origin)
    for stage in Stage
    for name, declaration in registry.declared(stage).items()
]


def test_each_layer_names_an_operator_and_a_cause():
    assert [name for name, *_ in DECLARED if not hasattr(torch.ops.aten, name.split(".")[0])] == []
    layers = [layer for found in registry.layers().values() for layer in found]
    assert {str(layer.origin) for layer in layers if not layer.origin.cause} == set()


def test_an_operator_has_one_file_among_the_repairs():
    """What CUDA asserts is no repair: it holds whichever kernel computes the operator."""
    files = collections.defaultdict(set)
    for name, stage, origin in DECLARED:
        if origin.file.startswith("aten/") and stage is not Stage.ASSERT:
            files[name.split(".")[0]].add(origin.file)
    assert {name: found for name, found in files.items() if len(found) > 1} == {}


def test_layers_at_one_key_are_in_the_order_of_their_stages():
    for name, layers in registry.layers().items():
        for key in {layer.key for layer in layers}:
            stages = [layer.stage.value for layer in layers if layer.key == key]
            assert stages == sorted(stages), name


def test_printing_an_operator(capsys):
    torch_xla_triton.print_operator(" aten::CumSum.default ")
    text = capsys.readouterr().out
    stages = re.findall(r"^  (\w+) at XLA: (\S+):\d+", text, re.MULTILINE)
    assert [stage for stage, _ in stages] == [
        "REPEAT",
        "KNOWN_VALUES",
        "COMPLEX",
        "SCALARS",
        "WIDEN",
        "REPAIR",
    ]
    assert stages[-1][1] == "aten/reductions.py"
    assert "overflows" in text

    torch_xla_triton.print_operator(torch.ops.aten.div)
    assert {"aten::div.Tensor", "aten::div.Scalar"} <= set(capsys.readouterr().out.splitlines())
    with pytest.raises(ValueError, match=r"no operator aten::div\.Nothing"):
        torch_xla_triton.print_operator("div.Nothing")


def test_a_declaration_after_init_is_an_error():
    with pytest.raises(RuntimeError, match="after init"):
        dispatch.declare("sin", widen=True)


def test_the_order_of_declarations_does_not_matter(run_program):
    """Both layers are declared before the package's own, and the outer one first."""
    run_program(
        """
        import pytest, torch, torch_xla_triton
        from torch_xla_triton.dispatch import Stage, declare, override

        calls = []

        def noting(stage):
            def layer(kernel, x):
                calls.append((stage, x.dtype))
                return kernel(x)

            override("tan", stage, cause="A test.")(layer)

        noting(Stage.REPAIR)
        noting(Stage.ACCELERATE)
        declare("tan", widen=True)
        with pytest.raises(RuntimeError, match="program.py.* tan a layer at Stage.REPAIR"):
            noting(Stage.REPAIR)
        with pytest.raises(TypeError, match="no rule 'wide'"):
            declare("tan", wide=True)
        torch_xla_triton.init()

        for x in torch.arange(3), torch.rand(3).bfloat16():
            calls.clear()
            torch.testing.assert_close(x.to("xla").tan().cpu(), x.tan())
            assert calls == [(Stage.REPAIR, torch.float32), (Stage.ACCELERATE, torch.float32)]
        # The layer for complex numbers lies outside those that were added.
        calls.clear()
        z = torch.randn(3, dtype=torch.complex64)
        torch.testing.assert_close(z.to("xla").tan().cpu(), z.tan())
        assert not calls
        """
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda device: torch.full((3, 3), 2 - 1j, device=device),
        lambda device: torch.eye(3, dtype=torch.complex128, device=device),
        lambda device: torch.tril_indices(3, 3, device=device),
    ],
    ids=["full", "eye", "tril_indices"],
)
def test_a_tensor_from_one_of_our_factories_shares_memory_with_its_views(make):
    def written(tensor):
        row = tensor[1]
        row.mul_(3)
        tensor.add_(1)
        return tensor.cpu(), row.cpu()

    torch.testing.assert_close(written(make("xla")), written(make("cpu")))
