"""TRL's `GRPOTrainer`, which generates between its steps. `make libraries` installs TRL."""

import copy
import random

import architectures
import pytest
import tokenizers
import transformers
from accelerate.state import AcceleratorState
from kernels import compilations

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("clean_graph", "full_precision")]

WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, 96))]
# A third of the words end a text, so that the longest completion changes from step to step.
ENDS = [2, *range(64, 96)]


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL then sends no statistics to the hub.
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
    )


def build(family="llama", **settings):
    model = architectures.build(family, num_hidden_layers=1, initializer_range=0.2, **settings)[0]
    model.generation_config.eos_token_id = ENDS
    return model


def reward(completion_ids, **_):
    return [float(ids[0] % 7 + len(ids)) for ids in completion_ids]


class Trainer(trl.GRPOTrainer):
    """Keeps its completions, or takes those of another run: samples differ between devices."""

    def __init__(self, model, folder, given=None, **settings):
        AcceleratorState._reset_state(reset_partial_state=True)
        self.completions, self.compilations, self._given = [], [], given
        draw = random.Random(0)
        prompts = [" ".join(draw.choices(WORDS[3:64], k=length)) for length in range(2, 22)]
        settings = {"learning_rate": 0.01, "logging_steps": 1, "save_strategy": "no"} | settings
        super().__init__(
            model,
            reward,
            trl.GRPOConfig(str(folder), max_completion_length=24, **settings),
            # datasets 5.2 fails to hash a table for a fingerprint of its own.
            datasets.Dataset(
                datasets.table.InMemoryTable.from_pydict({"prompt": prompts}), fingerprint="0"
            ),
            processing_class=tokenizer(),
        )

    def _get_train_sampler(self, *args):
        return [row for row in range(20) for _ in range(self.num_generations)]

    def _generate_single_turn(self, *args):
        self.compilations.append(compilations())
        if self._given is not None:
            return self._given[self.state.global_step]
        self.completions.append(super()._generate_single_turn(*args))
        return self.completions[-1]

    def logged(self, name):
        return [entry[name] for entry in self.state.log_history if name in entry]


@pytest.mark.parametrize(("settings", "tolerance"), [({}, 5e-2), ({"bf16": False}, 1e-3)])
def test_grpo_follows_the_cpu_and_stops_compiling(tmp_path, settings, tolerance):
    model = build()
    reference = copy.deepcopy(model)
    ours = Trainer(model, tmp_path, max_steps=12, **settings)
    ours.train()
    assert model.device.type == "xla"
    assert len({max(map(len, ids)) for ids, *_ in ours.completions}) > 2
    # A few statistics have the size of the number of completions that have ended.
    assert ours.compilations[-1] - ours.compilations[4] <= 2, ours.compilations

    theirs = Trainer(reference, tmp_path, ours.completions, max_steps=12, use_cpu=True, bf16=False)
    theirs.train()
    for name in ("loss", "grad_norm", "entropy"):
        assert ours.logged(name) == pytest.approx(theirs.logged(name), rel=tolerance), name


@pytest.mark.parametrize(
    ("family", "settings"), [("gpt2", {}), ("llama", {"pad_to_multiple_of": None})]
)
def test_no_padding_where_it_would_move_positions_or_is_declined(tmp_path, family, settings):
    assert Trainer(build(family), tmp_path, **settings).pad_to_multiple_of is None
