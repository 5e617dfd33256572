"""`Trainer` on batches whose lengths differ between ranks, against a loop on the CPU."""

import os

import torch
from rank_data import RANK, SIZE
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

STEPS = 2
CONFIG = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)


def make_model(seed):
    torch.manual_seed(seed)
    return LlamaForCausalLM(CONFIG)


def trains_evaluates_and_saves():
    generator = torch.Generator().manual_seed(1)
    rows = [torch.randint(32, (5 + 2 * n,), generator=generator) for n in range(SIZE)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    arguments = TrainingArguments(
        os.environ["REPORTS"],
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        num_train_epochs=STEPS,
        optim="sgd",
        learning_rate=0.5,
        lr_scheduler_type="constant",
        disable_tqdm=True,
    )
    trainer = Trainer(make_model(seed=RANK), arguments, train_dataset=data)
    trainer.train()
    predictions = trainer.predict(data).predictions

    reference = make_model(seed=0)
    optimizer = torch.optim.SGD(reference.parameters(), 0.5)
    for _ in range(STEPS):
        counts = [len(row) - 1 for row in rows]
        for row, count in zip(rows, counts, strict=True):
            (reference(row[None], labels=row[None]).loss * count / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    saved = LlamaForCausalLM.from_pretrained(f"{arguments.output_dir}/checkpoint-{STEPS}")
    for model in (trainer.model, saved):
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)
    for row, logits in zip(rows, predictions, strict=True):
        expected = reference(row[None]).logits[0]
        torch.testing.assert_close(torch.tensor(logits[: len(row)]), expected)


CHECKS = [trains_evaluates_and_saves]
