"""The examples run. test_custom_call.py runs the one with C++."""

import doctest
import operator
import re
import runpy
from pathlib import Path

import pytest

import torch_xla_triton

ROOT = Path(__file__).parents[1]


def test_vector_add(capsys):
    runpy.run_path(str(ROOT / "examples" / "vector_add.py"))
    assert "sum(x + sin x) =" in capsys.readouterr().out


def test_llama_trains_as_in_pytorch(capsys, monkeypatch):
    def losses(device):
        monkeypatch.setattr(
            "sys.argv", ["train_llama.py", "--tiny", "--steps=5", f"--device={device}"]
        )
        runpy.run_path(str(ROOT / "examples" / "train_llama.py"), run_name="__main__")
        return list(map(float, re.findall(r"loss (\S+)", capsys.readouterr().out)))

    expected = losses("cpu")
    assert losses("XLA") == pytest.approx(expected, abs=5e-3)
    assert expected[-1] < expected[0] - 0.02


@pytest.mark.parametrize(
    "page", ["README.md", "docs/usage.md", "docs/models.md", "docs/memory.md", "docs/steps.md"]
)
def test_the_python_in_the_docs(page, tmp_path):
    """A page's blocks make one program, which checks its own results."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert any("assert" in block for block in blocks)
    program = tmp_path / "page.py"
    # Its kernels keep its globals, and a shared tensor there would make later tests' syncs wait.
    program.write_text("\n".join([*blocks, "globals().clear()"]))
    runpy.run_path(str(program))


def public_functions():
    names = [name for name in torch_xla_triton.__all__ if name != "ops"]
    return [*names, *(f"ops.{name}" for name in torch_xla_triton.ops.__all__)]


@pytest.mark.parametrize("name", public_functions())
def test_the_example_in_a_docstring(name, tmp_path):
    """Those with a prompt are run, from a file, since Triton reads a kernel's source."""
    docstring = operator.attrgetter(name)(torch_xla_triton).__doc__
    assert "Example:" in docstring
    lines = ["import torch, torch_xla_triton, triton, triton.language as tl"]
    for example in doctest.DocTestParser().get_examples(docstring):
        check = f"assert repr({example.source.strip()}) == {example.want.strip()!r}"
        lines.append(check if example.want else example.source)
    program = tmp_path / "example.py"
    program.write_text("\n".join(lines))
    runpy.run_path(str(program))
