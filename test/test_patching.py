"""Declaring and applying patches. See Note [Patches]."""

import importlib
import importlib.util
import pkgutil
import sys
import types

import pytest

from torch_xla_triton import patching


def unapplied():
    """A copy of the module, in which nothing has been declared or applied."""
    spec = importlib.util.spec_from_file_location("torch_xla_triton.copy", patching.__file__)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def declare(fresh, owner, file, **options):
    """As if in `file`: a patch that appends the file's name to what `owner.call()` gives."""
    source = "patch(owner, 'call', **options)(lambda call: lambda: [*call(), file])"
    names = {"patch": fresh.patch, "owner": owner, "options": options, "file": file}
    exec(compile(source, file, "exec"), names)


@pytest.fixture
def owner():
    module = types.ModuleType("owner")
    module.call = list
    return module


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The name of a module that has not been imported."""
    (tmp_path / "some_library.py").write_text("class Thing:\n    call = list\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield "some_library"
    sys.modules.pop("some_library", None)


@pytest.mark.filterwarnings("error:torch_xla_triton cannot patch")
def test_every_patch_has_a_cause_and_a_target():
    declared = list(patching.declared())
    assert len(declared) > 100
    assert [target for target, origin in declared if not origin.cause.endswith(".")] == []
    for target, _ in declared:
        is_installed = not target.startswith("trl.") or importlib.util.find_spec("trl")
        if is_installed and not target.endswith("()"):
            assert pkgutil.resolve_name(target) is not None, target


@pytest.mark.parametrize("files", ["abcd", "dcba", "cadb"])
def test_the_order_does_not_depend_on_that_of_imports(owner, files):
    fresh = unapplied()
    for file in files:
        declare(fresh, owner, file, outermost=file == "a", innermost=file == "d")
    assert owner.call() == []
    fresh.apply_all()
    assert owner.call() == ["d", "b", "c", "a"]
    assert [origin.file for _, origin in fresh.declared()] == ["a", "c", "b", "d"]


@pytest.mark.parametrize("place", ["innermost", "outermost"])
def test_two_claims_to_one_place(owner, place):
    fresh = unapplied()
    declare(fresh, owner, "a", **{place: True})
    with pytest.raises(RuntimeError, match=r"a:1 and b:1 claim one place .* owner.call"):
        declare(fresh, owner, "b", **{place: True})


def test_two_replacements_of_one_attribute(owner):
    replace = unapplied().replace(owner, "call")
    replace(tuple)
    with pytest.raises(RuntimeError, match="claim one place"):
        replace(set)


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_a_module_that_is_named_by_text(library, is_imported_first):
    fresh = unapplied()
    declare(fresh, f"{library}:Thing", "a")
    if is_imported_first:
        importlib.import_module(library)
    fresh.apply_all()
    assert (library in sys.modules) == is_imported_first
    assert importlib.import_module(library).Thing.call() == ["a"]


def test_a_version_of_a_library_that_lacks_the_attribute(library):
    fresh = unapplied()
    declare(fresh, library, "a", cause="It would be wrong.")
    fresh.apply_all()
    with pytest.warns(UserWarning, match=r"cannot patch some_library.call.*It would be wrong"):
        assert not hasattr(importlib.import_module(library), "call")


def test_a_version_of_a_library_that_lacks_the_module(library):
    fresh = unapplied()
    declare(fresh, f"{library}.moved:Thing", "a", cause="It would be wrong.")
    fresh.apply_all()
    with pytest.warns(UserWarning, match=r"cannot patch some_library.moved.*It would be wrong"):
        importlib.import_module(library)


def test_a_declaration_after_init(owner):
    with pytest.raises(RuntimeError, match="after init"):
        declare(patching, owner, "a")
    with pytest.raises(RuntimeError, match="after init"):
        patching.at_init()(print)


def test_printing_changes_nothing_and_is_the_same_after_init(run_program):
    process = run_program("""
        import sys, torch, torch_xla, torch_xla_triton

        apply = torch.nn.Module._apply
        torch_xla_triton.print_patches()
        assert torch.nn.Module._apply is apply
        assert not torch_xla._XLAC._xla_runtime_is_initialized()
        print("----")
        torch_xla_triton.init()
        torch_xla_triton.print_patches()
        assert torch.nn.Module._apply is not apply
        assert not {"transformers", "accelerate"} & sys.modules.keys()
    """)
    before, after = process.stdout.split("----\n")
    assert before == after
    assert "Module._apply  (device/parameters.py:" in before
    assert "unties shared weights" in " ".join(before.split())
