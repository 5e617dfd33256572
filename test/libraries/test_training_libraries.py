"""Trainer, accelerate, peft and Lightning, as their own documentation uses them."""

import argparse
import copy

import architectures
import pytest
import torch
import torch_xla.debug.metrics as metrics
import transformers

import torch_xla_triton

accelerate = pytest.importorskip("accelerate")

pytestmark = pytest.mark.usefixtures("clean_graph", "full_precision")

TOKENS = torch.randint(3, 96, (24, 10), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": ids, "labels": ids} for ids in TOKENS]


@pytest.fixture(autouse=True)
def new_accelerator_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def llama():
    return architectures.build("llama", num_hidden_layers=1, tie_word_embeddings=True)[0].train()


def plain_losses(model, batches, accumulation=1, clip=None, decay_over=None):
    """On the CPU, in the order of DATA."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    losses = []
    for step, batch in enumerate(TOKENS.split(4 * accumulation)[:batches]):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / decay_over if decay_over else 1)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(DATA)


def trainer_losses(model, folder, resume=None, **arguments):
    arguments = {
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "save_strategy": "no",
    } | arguments
    settings = transformers.TrainingArguments(
        folder, learning_rate=0.01, logging_steps=1, **arguments
    )
    trainer = InOrder(model, settings, train_dataset=DATA)
    metrics.clear_counters()
    trainer.train(resume)
    assert next(model.parameters()).is_xla
    assert set(metrics.executed_fallback_ops()) <= {"aten::_local_scalar_dense"}
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    "arguments",
    [{}, {"bf16": True}, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}],
    ids=["default", "bf16", "accumulation and checkpointing"],
)
def test_trainer(tmp_path, arguments):
    accumulation = arguments.get("gradient_accumulation_steps", 1)
    expected = plain_losses(llama(), 3, accumulation, clip=1, decay_over=3)
    model, dtypes = llama(), set()
    model.lm_head.register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
    losses = trainer_losses(model, tmp_path, **arguments)
    assert losses == pytest.approx(expected, rel=3e-3 if "bf16" in arguments else 2e-4)
    assert dtypes == {torch.bfloat16 if "bf16" in arguments else torch.float32}


def test_trainer_compiles(tmp_path, fresh_compiler):
    expected = plain_losses(llama(), 3, clip=1, decay_over=3)
    assert trainer_losses(llama(), tmp_path, torch_compile=True) == pytest.approx(
        expected, rel=2e-4
    )
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"]


def test_trainer_saves_and_resumes(tmp_path):
    expected = plain_losses(llama(), 4, clip=1, decay_over=4)
    arguments = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    trainer_losses(llama(), tmp_path, **arguments)
    resumed = trainer_losses(llama(), tmp_path, str(tmp_path / "checkpoint-2"), **arguments)
    assert resumed == pytest.approx(expected, rel=2e-4)


def test_trainers_resumed_run_repeats_its_dropout(tmp_path):
    def model():
        return architectures.build("llama", num_hidden_layers=1, attention_dropout=0.5)[0].train()

    arguments = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    whole = trainer_losses(model(), tmp_path, **arguments)
    resumed = trainer_losses(model(), tmp_path, str(tmp_path / "checkpoint-2"), **arguments)
    assert resumed == pytest.approx(whole, rel=1e-6)
    assert trainer_losses(model(), tmp_path, seed=1, max_steps=4) != pytest.approx(whole, rel=1e-5)


def test_lora(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=4))
    expected = plain_losses(copy.deepcopy(model), 3, clip=1, decay_over=3)
    assert trainer_losses(model, tmp_path) == pytest.approx(expected, rel=2e-4)
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(llama(), tmp_path / "adapter")
    merged = model.merge_and_unload()(TOKENS.to("xla")).logits
    torch.testing.assert_close(merged.cpu(), loaded.cpu()(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_saving_and_loading_a_model_with_tied_weights(tmp_path):
    llama().to("xla").save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="xla")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(loaded(TOKENS.to("xla")).logits.cpu(), llama()(TOKENS).logits)


def test_training_a_pretrained_model(tmp_path):
    llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = plain_losses(llama(), 3, clip=1, decay_over=3)
    assert trainer_losses(model, tmp_path) == pytest.approx(expected, rel=2e-4)


@pytest.mark.sweep
def test_trainer_on_a_stream(tmp_path):
    """accelerate broadcasts its batches, from the loader's thread."""

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(DATA[:14])

    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "max_steps": 3}
    settings = transformers.TrainingArguments(
        tmp_path, learning_rate=0.01, save_strategy="no", **sizes
    )
    trainer, reference = transformers.Trainer(llama(), settings, train_dataset=Stream()), llama()
    expected = plain_losses(reference, 3, clip=1, decay_over=3)
    assert trainer.train().training_loss == pytest.approx(sum(expected) / 3, rel=2e-4)
    logits = torch.from_numpy(trainer.predict(Stream()).predictions)
    torch.testing.assert_close(logits, reference(TOKENS[:14]).logits, atol=2e-3, rtol=0)


def test_accelerate():
    accelerator, model = accelerate.Accelerator(), llama()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    loader = torch.utils.data.DataLoader(DATA, batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    losses = []
    for batch in loader:
        optimizer.zero_grad()
        loss = model(**batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    assert loss.is_xla
    assert losses == pytest.approx(plain_losses(llama(), 6, clip=1), rel=2e-4)


def test_accelerate_exchanges_as_in_one_cuda_process():
    accelerator, utils = accelerate.Accelerator(), accelerate.utils
    objects = [{"prompt": "text"}, argparse.Namespace(rate=0.1)]
    assert utils.gather_object(objects) == accelerator.gather_for_metrics(objects) == objects
    assert utils.broadcast_object_list(list(objects)) == objects
    for values in TOKENS, TOKENS[0, 0]:
        exchanges = accelerator.gather, accelerator.pad_across_processes, utils.broadcast
        for exchange in (*exchanges, accelerator.reduce):
            result = exchange(values.to("xla") + 1)
            assert result.is_xla and torch.equal(result.cpu(), values + 1)
    accelerator.wait_for_everyone()


@pytest.mark.parametrize(
    "precision", [pytest.param("32-true", marks=pytest.mark.sweep), "bf16-mixed"]
)
def test_lightning(tmp_path, precision):
    lightning, losses, kinds = pytest.importorskip("pytorch_lightning"), [], set()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def training_step(self, batch):
            output = self.model(**batch)
            losses.append(output.loss.detach())
            kinds.add((output.logits.device.type, output.logits.dtype))
            return output.loss

        def validation_step(self, batch):
            self.log("loss", self.model(**batch).loss, batch_size=4)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, weight_decay=0)

    strategy = torch_xla_triton.lightning_strategy()
    trainer = lightning.Trainer(
        strategy=strategy, max_epochs=1, precision=precision, default_root_dir=tmp_path
    )
    loader = torch.utils.data.DataLoader(DATA, batch_size=4)
    trainer.fit(Module(), loader, loader)
    assert kinds == {("xla", torch.float32 if precision == "32-true" else torch.bfloat16)}
    assert [loss.item() for loss in losses] == pytest.approx(plain_losses(llama(), 6), rel=3e-3)
    assert trainer.callback_metrics["loss"] < losses[0].item()
