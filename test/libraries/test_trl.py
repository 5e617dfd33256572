"""TRL's `GRPOTrainer`, which generates between its steps. `make libraries` installs TRL."""

import random

import architectures
import pytest
import tokenizers
import torch_xla
import transformers
from accelerate.state import AcceleratorState
from support import compilations

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.usefixtures("clean_graph", "full_precision"),
    pytest.mark.filterwarnings(r"error:generate\(\) of"),
]

WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, 96))]
# An eighth of the words end a text, so that the longest completion changes from step to step.
ENDS = [2, *range(85, 96)]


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
        self.completions, self.compilations, self.addresses = [], [], []
        self._given = given
        draw = random.Random(0)
        prompts = [" ".join(draw.choices(WORDS[3:64], k=length)) for length in range(2, 22)]
        settings = {"learning_rate": 0.01, "logging_steps": 1, "save_strategy": "no"} | settings
        super().__init__(
            model,
            reward,
            trl.GRPOConfig(str(folder), max_completion_length=96, **settings),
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
        self.addresses.append(torch_xla._XLAC._unsafe_buffer_pointer(self.model.lm_head.weight))
        return self.completions[-1]

    def logged(self, name):
        return [entry[name] for entry in self.state.log_history if name in entry]


def assert_follows_the_cpu(ours, folder, tolerance):
    """Gives the CPU's trainer."""
    steps = ours.args.max_steps
    theirs = Trainer(build(), folder, ours.completions, max_steps=steps, use_cpu=True, bf16=False)
    theirs.train()
    for name in ("loss", "grad_norm", "entropy"):
        assert len(ours.logged(name)) == steps
        assert ours.logged(name) == pytest.approx(theirs.logged(name), rel=tolerance), name
    return theirs


def test_grpo_on_its_defaults_stops_compiling(tmp_path, limits):
    limits(compiled_sizes=1)  # Otherwise a few tiny graphs compile for the first eight lengths.
    ours = Trainer(build(), tmp_path, max_steps=8)
    ours.train()
    assert len({max(map(len, ids)) for ids, *_ in ours.completions[3:]}) > 2
    assert ours.compilations[-1] - ours.compilations[3] <= 2, str(ours.compilations)
    # An update is in place only if nothing else holds the old weights.
    assert len(set(ours.addresses[1:])) == 1
    assert_follows_the_cpu(ours, tmp_path, 5e-2)


def test_grpo_in_float32_generates_with_its_newest_weights(tmp_path):
    def likeliest(trainer):
        trainer.generation_config.temperature = 1e-5
        return trl.GRPOTrainer._generate_single_turn(trainer, [[5, 9, 7]] * 8, None, 8)[0]

    ours = Trainer(build(), tmp_path, max_steps=3, bf16=False)
    ours.train()
    texts = likeliest(ours)
    assert texts == likeliest(assert_follows_the_cpu(ours, tmp_path, 1e-3))
    assert texts != likeliest(Trainer(build(), tmp_path, use_cpu=True, bf16=False))


@pytest.mark.parametrize(
    ("family", "settings"), [("gpt2", {}), ("llama", {"pad_to_multiple_of": None})]
)
def test_no_padding_where_it_would_move_positions_or_is_declined(tmp_path, family, settings):
    assert Trainer(build(family), tmp_path, **settings).pad_to_multiple_of is None
