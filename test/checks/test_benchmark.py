"""The benchmark passes a training run that only rounds differently, and fails a broken one."""

import json
import math
import random
from pathlib import Path

import pytest
import torch

from benchmarks import (
    correctness,
    decoding,
    flex,
    gradients,
    jobs,
    publish,
    report,
    scaling,
    training,
)
from benchmarks.__main__ import CONTESTANTS, conclude
from benchmarks.devices import Xla
from benchmarks.workloads import DECODING, JOBS, SHALLOW, TRAINING

TINY = {"n_layer": 2, "n_embd": 64, "n_head": 1, "vocab_size": 128, "n_positions": 64}
WITHOUT_DROPOUT = SHALLOW["gpt2"].but(4, **TINY)._replace(length=64)
WITH_DROPOUT = TRAINING["gpt2"].but(4, **TINY)._replace(length=64)
LAYER = "transformer.h.1.attn.c_proj.weight"


class Cpu:
    name = "cpu"
    end_step = finish = forget_peak = staticmethod(lambda: None)


def results(workload, way="xla+eager", device=Cpu, fault=None):
    """The default way is the plain loop, without what eager adds to be the reference."""
    loop = training.Loop(workload, way, device)
    if fault:
        fault(loop.model.get_parameter(LAYER))
    loop.train(1)
    loop.keep_first_gradients()
    loop.train(1)
    return loop.evidence()


def judged(ours, eager):
    referee = correctness.Referee()
    figures = referee.figures("gpt2/xla", ours) | referee.figures("gpt2/eager", eager)
    assert list(correctness.verdicts(figures)) == ["gpt2/xla"]
    return json.loads(json.dumps(figures))


@pytest.fixture(scope="module")
def eager():
    return results(WITHOUT_DROPOUT, "eager")


def changed(change):
    return lambda parameter: parameter.register_hook(change)


FAULTS = {
    "missing": lambda parameter: parameter.requires_grad_(False),
    "zero": changed(torch.zeros_like),
    "wrong sign": changed(torch.neg),
    "doubled": changed(lambda gradient: 2 * gradient),
    "a tenth too small": changed(lambda gradient: 0.9 * gradient),
    "transposed": changed(lambda gradient: gradient.t().contiguous()),
    "an eighth of the rows missing": changed(
        lambda gradient: gradient.index_fill(0, torch.arange(8), 0)
    ),
    "not a number": changed(lambda gradient: gradient * math.nan),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_gradient_in_one_layer_fails(eager, fault):
    figures = judged(results(WITHOUT_DROPOUT, fault=FAULTS[fault]), eager)
    assert LAYER in correctness.failures(figures)["gpt2/xla"]
    assert conclude(figures) == 1


def test_float32_passes_beside_bf16(eager, monkeypatch):
    monkeypatch.setattr(training.Loop, "_loss", lambda _, model, batch: model(**batch).loss)
    exact = results(WITHOUT_DROPOUT)
    assert exact["gradients"] != eager["gradients"]
    assert conclude(judged(exact, eager)) == 0


def test_our_compiled_step_passes(eager, fresh_compiler):
    assert conclude(judged(results(WITHOUT_DROPOUT, "xla", Xla()), eager)) == 0


TINY_LLAMA = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 128}
TINY_LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 1}
# Each one's length, and its settings.
SHRUNK = {
    "dit": (16, {"blocks": 2, "width": 64}),
    "convnext": (32, {"num_stages": 2, "depths": [1, 1], "hidden_sizes": [16, 32]}),
    "unet": (8, {"widths": (64, 128)}),
    "flex": (150, {"blocks": 2, "width": 64}),
    **dict.fromkeys(("wide", "wide8", "deep"), (32, TINY_LLAMA)),
}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", SHRUNK)
def test_a_shrunk_workload_trains_as_on_the_cpu(name, fresh_compiler):
    if name == "wide8":
        pytest.importorskip("torchao")
    length, settings = SHRUNK[name]
    workload = TRAINING[name].but(2, **settings)._replace(length=length)
    ours = results(workload, "xla+eager" if name == "deep" else "xla", Xla())
    assert conclude(judged(ours, results(workload, "eager"))) == 0


@pytest.mark.sweep
@pytest.mark.parametrize("case", report.FLEX_CASES)
def test_a_shrunk_case_of_flex_attention_passes_its_check(case, monkeypatch, fresh_compiler):
    for name, value in {"SHAPE": (1, 2, 100, 64), "WINDOW": 20, "DOCUMENT": 30, "LINKS": 1}.items():
        monkeypatch.setattr(flex, name, value)
    _, figures = flex.run(f"xla/{case}", None)
    assert list(figures) == ["us"]


def test_other_masks_pass_and_do_not_hide_a_wrong_sign():
    eager = results(WITH_DROPOUT, "eager")
    honest = results(WITH_DROPOUT)
    assert honest["losses"] != eager["losses"]
    assert conclude(judged(honest, eager)) == 0
    assert conclude(judged(results(WITH_DROPOUT, fault=FAULTS["wrong sign"]), eager)) == 1


@pytest.mark.parametrize("name", report.SHALLOW_WORKLOADS)
def test_a_shallow_model_has_no_dropout(name):
    config = SHALLOW[name].model_class.config_class(**SHALLOW[name].settings)
    rates = {key: rate for key, rate in config.to_dict().items() if "drop" in key}
    rates.pop("summary_first_dropout", None)  # Of a head that this model does not have.
    assert not any(rates.values())


@pytest.mark.parametrize("shape", [(5,), (509, 509), (3000, 64)])
def test_a_sketch_keeps_distances(shape):
    first, second = torch.randn(shape) + 1, torch.randn(shape)
    distance = math.dist(gradients.sketch(first), gradients.sketch(second))
    assert distance == pytest.approx(torch.dist(first, second).item(), rel=0.1)


def test_losses():
    eager = [6 + 5 * 0.9**step for step in range(47)]
    spiked = [*eager[:9], eager[9] + 2, *eager[10:]]
    assert correctness.loss_error(spiked, eager, has_dropout=True) < 1
    assert correctness.loss_error(spiked, eager, has_dropout=False) > 1
    stalled = [max(loss, 8) for loss in eager]
    for losses in stalled, [*eager[:-1], math.nan], [eager[0] + 0.5, *eager[1:]]:
        for has_dropout, in_float8 in (False, False), (True, False), (False, True):
            assert correctness.loss_error(losses, eager, has_dropout, in_float8) > 1
    drifted = [*eager[:6], *(loss + 0.5 for loss in eager[6:])]
    assert correctness.loss_error(drifted, eager, has_dropout=False, in_float8=True) < 1
    assert correctness.loss_error(drifted, eager, has_dropout=False) > 1


def test_a_job_is_judged_as_far_as_it_got():
    def status(losses, has_dropout):
        figures = {"jobs/sft/xla:job_losses": losses, "jobs/sft/eager:job_losses": eager}
        return conclude(
            figures | {f"jobs/sft/{w}:has_dropout": has_dropout for w in ("xla", "eager")}
        )

    eager = [0.5 + 0.2 * 0.9**step for step in range(200)]
    noisy = [loss + 0.05 * (-1) ** step for step, loss in enumerate(eager)]
    assert [status(noisy, True), status(noisy[:23], True), status(eager[:4], False)] == [0, 0, 0]
    assert [status(noisy, False), status([0.7] * 200, True), status([math.nan], False)] == [1, 1, 1]


@pytest.mark.parametrize(("batches", "has_dropout"), [(0, False), (1, True)])
def test_a_job_with_nothing_to_compare_has_no_error(batches, has_dropout):
    figures = {}
    for way, count in ("eager", 200), ("xla", 200), ("compile", batches):
        figures[f"jobs/sft/{way}:job_losses"] = [0.5 + 0.9**step for step in range(count)]
        figures[f"jobs/sft/{way}:has_dropout"] = has_dropout
    errors = correctness.job_errors(figures)
    assert errors["jobs/sft/xla"] == 0 and "jobs/sft/compile" not in errors


@pytest.mark.parametrize(
    "name", ["embed", *(pytest.param(n, marks=pytest.mark.sweep) for n in ("classify", "sft"))]
)
def test_a_job_on_xla_gives_the_losses_of_the_cpu(name, fresh_compiler):
    tiny = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 16, "vocab_size": 64}
    tiny |= {"num_attention_heads": 3, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    workload = JOBS[name].but(3, **tiny)._replace(length=10)
    ours, theirs = jobs.Job(workload, "xla", True), jobs.Job(workload, "cpu", False)
    assert len({batch["input_ids"].shape for batch in ours.batches[:3]}) > 1
    losses = [[job.step(batch) for batch in job.batches[:3]] for job in (ours, theirs)]
    assert correctness.job_error(*losses, has_dropout=False) < 1


TINY_WRITERS = {
    "single": {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 16},
    "t5": {"num_layers": 1, "d_model": 16, "d_kv": 4, "d_ff": 16},
    "whisper": {"encoder_layers": 1, "decoder_layers": 1, "d_model": 24, "max_source_positions": 5},
}


@pytest.mark.parametrize("name", TINY_WRITERS)
def test_one_wrong_token_fails(name):
    workload = DECODING[name].but(2, **TINY_WRITERS[name])._replace(length=10)
    writer = decoding.Writer(workload, "cpu", 16, is_static=False)
    [prompt] = workload.batches(writer.model.config, 1)
    right = writer.write(prompt)
    wrong = right.index_fill(1, torch.tensor(15), 77)
    errors = [writer.error(prompt, tokens) for tokens in (right, wrong)]
    assert [conclude({f"decode/{name}/xla:token_error": error}) for error in errors] == [0, 1]


@pytest.mark.sweep
def test_requests_on_xla_pass():
    workload = JOBS["requests"].but(1, num_hidden_layers=1, vocab_size=64)._replace(length=10)
    job = jobs.Requests(workload, "xla", is_static=False)
    assert job.evidence([job.step(batch) for batch in job.batches[:3]])["token_error"] < 1


@pytest.mark.parametrize(
    ("name", "status"), [("qwen/liger+compile", 0), ("qwen/liger", 1), ("qwen/xla", 1)]
)
def test_only_a_listed_peer_may_stop(name, status):
    assert conclude(correctness.Referee().figures(name, None)) == status


def made_up_figures():
    figures = {"gpu": "NVIDIA X1, 1.2"}
    for name in CONTESTANTS:
        if name.endswith(("/xla", "/eager")) and name.split("/")[-2] in report.PEERS:
            figures |= {f"{name}:losses": [2.0, 1.0], f"{name}:has_dropout": False}
            figures[f"{name}:comparisons"] = {"weight": [1, 1, 0.01, 0.01]}
        if name.startswith("jobs/"):
            figures |= {f"{name}:job_losses": [2.0, 1.0], f"{name}:has_dropout": False}
    for table in report.tables(figures).values():
        figures |= {key: random.uniform(1, 2) for key in table.missing}
    assert {key.partition(":")[0] for key in figures} == {"gpu", *CONTESTANTS}
    return figures


def test_a_peer_that_trains_wrongly_is_not_the_fastest():
    figures = made_up_figures() | {"llama/liger+compile:step_ms": 0.1}
    assert report.tables(figures)["headlines"].rows[0][1] == "Liger with `torch.compile`"
    figures["llama/liger+compile:comparisons"] = {"weight": [1, 1, 2, 0.01]}
    figures |= {"llama/liger+compile:losses": [2.0, 1.0], "llama/liger+compile:has_dropout": False}
    assert report.tables(figures)["headlines"].rows[0][1] != "Liger with `torch.compile`"


def test_a_run_fills_the_tables_of_the_docs_only_where_it_is_whole():
    figures = made_up_figures()
    pages = "".join((Path(__file__).parents[2] / name).read_text() for name in publish.PAGES)
    whole = publish.rewritten(pages, figures)
    assert all(table.markdown() in whole for table in report.tables(figures).values())
    assert publish.rewritten(whole, figures) == whole
    del figures["bert/compile+graphs:step_ms"]
    kept = publish.rewritten(pages, figures)
    assert report.tables(figures)["headlines"].markdown() in kept
    assert "X1 | fastest peer" in whole and "X1 | fastest peer" not in kept


def test_a_later_part_of_a_run_replaces_a_contestant():
    first = {"gpu": "X1", "a:has_stopped": True, "b:us": 1}
    assert report.merged([first, {"gpu": "X1", "a:us": 2}]) == {"gpu": "X1", "a:us": 2, "b:us": 1}
    with pytest.raises(SystemExit, match="different GPUs"):
        report.merged([first, {"gpu": "X2"}])


def test_collectives_and_buffers_are_read_from_xlas_dumps():
    hlo = """
      %a = (bf16[4,2]{1,0}, f32[]) all-reduce-start(%x, %y), replica_groups={}
      %b = (bf16[4,2]{1,0}, f32[]) all-reduce-done(%a)
      %c = ((f32[3]{0}, s8[1]{0}), (f32[12]{0}, s8[4]{0})) all-gather-start(%x, %y)
      ROOT %d = bf16[5]{0} reduce-scatter(%x), dimensions={0}
      %e = bf16[5]{0} add(%reduce-scatter, %all-gather)
    """
    sent = {"all-reduce": 20 * 1.5, "all-gather": 52 * 0.75, "reduce-scatter": 10 * 3}
    assert scaling.bytes_sent(hlo, devices=4) == sent
    buffers = "allocation 0: size 64, page 0, parameter 0, shape:\nallocation 1: size 8, temp:"
    assert scaling.inputs_and_all_buffers(buffers) == (64, 72)
