"""TRL's `SFTTrainer` with its own collator. `make libraries` installs TRL."""

import copy

import architectures
import pytest
import tokenizers
import torch
import transformers
from accelerate.state import AcceleratorState
from support import compilations

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.usefixtures("clean_graph", "fresh_compiler", "full_precision"),
]
LENGTHS = (9, 21, 13, 27, 18, 11, 25, 23, 14, 29, 10, 19)


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL then sends no statistics to the hub.
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


class Trainer(trl.SFTTrainer):
    def __init__(self, model, folder, **settings):
        AcceleratorState._reset_state(reset_partial_state=True)
        self.compilations = []
        torch.manual_seed(0)
        rows = [torch.randint(3, 90, [n]).tolist() for most in LENGTHS for n in (most, most - 4)]
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "</s>": 2}))
        super().__init__(
            model,
            trl.SFTConfig(
                str(folder),
                per_device_train_batch_size=2,
                num_train_epochs=1,
                learning_rate=0.01,
                logging_steps=1,
                save_strategy="no",
                bf16=False,
                dataset_kwargs={"skip_prepare_dataset": True},
                **settings,
            ),
            # datasets 5.2 fails to hash a table for a fingerprint of its own.
            train_dataset=datasets.Dataset(
                datasets.table.InMemoryTable.from_pydict({"input_ids": rows}), fingerprint="0"
            ),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
            ),
        )

    def _get_train_sampler(self, *args):
        return range(2 * len(LENGTHS))

    def training_step(self, *args):
        self.compilations.append(compilations())
        return super().training_step(*args)

    def logged(self):
        names = "loss", "entropy", "mean_token_accuracy"
        return [[each[name] for name in names] for each in self.state.log_history if "loss" in each]


def test_it_follows_the_cpu_and_stops_compiling(tmp_path):
    model = architectures.build("llama", num_hidden_layers=1, initializer_range=0.2)[0]
    reference = copy.deepcopy(model)
    ours = Trainer(model, tmp_path, torch_compile=True)
    ours.train()
    assert model.device.type == "xla"
    theirs = Trainer(reference, tmp_path, use_cpu=True)
    theirs.train()
    torch.testing.assert_close(ours.logged(), theirs.logged(), rtol=2e-3, atol=2e-3)
    assert ours.compilations[-1] == ours.compilations[-6], ours.compilations
