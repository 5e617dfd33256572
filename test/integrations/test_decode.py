"""`generate(custom_generate=decode)` against transformers' own loop on the CPU."""

import copy
import warnings

import architectures
import pytest
import torch
import transformers
from kernels import assert_close, assert_equal, compilations

import torch_xla_triton
from torch_xla_triton import decode
from torch_xla_triton.integrations.transformers.decoding import generate, steps

pytestmark = pytest.mark.usefixtures("clean_graph", "full_precision")

IN_CI = ["llama", "gemma2", "gpt2"]
OTHERS = ["mistral", "qwen2", "qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "gemma3", "phi3"]
OTHERS += ["gpt_neox", "opt", "bloom", "falcon"]


def models(name="llama", **settings):
    """Weights so large that each token depends on its context."""
    settings |= {"initializer_range": 0.4, "init_std": 0.4, "tie_word_embeddings": False}
    model, _ = architectures.build(name, **settings)
    return model, copy.deepcopy(model).to("xla")


@pytest.fixture(scope="module")
def llama():
    return models()


def prompts(*lengths):
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(3, 96, mask.shape) * mask, "attention_mask": mask.long()}


def on_xla(model, inputs, **options):
    inputs = {name: tensor.to("xla") for name, tensor in inputs.items()}
    return model.generate(**inputs, custom_generate=decode, **options)


def check(pair, inputs, **options):
    actual = on_xla(pair[1], inputs, **options)
    assert actual.device.type == "xla"
    assert_equal(actual, pair[0].generate(**inputs, **options))
    return actual.cpu()


@pytest.mark.parametrize(
    "name", [*IN_CI, *(pytest.param(name, marks=pytest.mark.sweep) for name in OTHERS)]
)
def test_greedy_tokens_are_transformers_own(name):
    pair = models(name)
    tokens = check(pair, prompts(7, 3, 9), max_new_tokens=12, min_new_tokens=12)
    assert len(tokens[:, 9:].unique()) > 6
    check(pair, prompts(6), max_new_tokens=8)


@pytest.mark.parametrize("count", [2, steps.RUN + 1, 27])
def test_runs_that_pass_the_end_of_the_cache(llama, count):
    check(llama, prompts(5), max_new_tokens=count, min_new_tokens=count)


def test_autocast_holds_in_every_step():
    _, model = models()
    model.lm_head.register_forward_hook(lambda *call: call[-1] * (call[-1].dtype != torch.bfloat16))
    with torch.autocast("xla", torch.bfloat16):
        assert on_xla(model, prompts(5), max_new_tokens=4)[0, 5:].tolist() == [0] * 4


def test_compilations_do_not_grow(llama):
    check(llama, prompts(5, 4), max_new_tokens=3)
    before = compilations()
    check(llama, prompts(5, 2), max_new_tokens=25)
    assert compilations() == before


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "top_k": 0, "top_p": 1e-4, "temperature": 0.7, "min_p": 0.1},
        {"no_repeat_ngram_size": 1, "bad_words_ids": [[5], [7, 9]], "suppress_tokens": [11]},
        {"forced_eos_token_id": 2, "sequence_bias": [[[8], 3.0]]},
        {"prefix_allowed_tokens_fn": lambda row, tokens: list(range(len(tokens), 40))},
        {"max_new_tokens": 1},
        {"cache_implementation": "static"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(llama, options):
    check(llama, prompts(5, 4), **{"max_new_tokens": 14} | options)


class Collector(transformers.generation.BaseStreamer):
    def __init__(self):
        self.pieces = []

    def put(self, value):
        self.pieces.append(value.tolist())

    def end(self):
        self.pieces.append("end")


def test_stop_tokens_and_streamers(llama):
    inputs = prompts(5, 4)
    free = llama[0].generate(**inputs, max_new_tokens=12, min_new_tokens=12)
    options = {"max_new_tokens": 20, "eos_token_id": [int(free[0, 7]), int(free[1, 10])]}
    streamers = Collector(), Collector()
    tokens = on_xla(llama[1], inputs, streamer=streamers[0], **options)
    assert_equal(tokens, llama[0].generate(**inputs, streamer=streamers[1], **options))
    assert tokens.shape[1] <= 11
    assert streamers[0].pieces == streamers[1].pieces
    assert check(llama, inputs, min_new_tokens=7, **options).shape[1] > 11


def test_stop_strings(llama):
    from tokenizers import Tokenizer, decoders
    from tokenizers.models import BPE

    letters = Tokenizer(BPE({chr(33 + token): token for token in range(94)}, []))
    letters.decoder = decoders.Fuse()
    tokenizer, inputs = transformers.TokenizersBackend(tokenizer_object=letters), prompts(5)
    text = tokenizer.decode(llama[0].generate(**inputs, max_new_tokens=9, min_new_tokens=9)[0, 7:9])
    tokens = check(llama, inputs, max_new_tokens=20, stop_strings=[text], tokenizer=tokenizer)
    assert tokens.shape[1] <= 9


def test_scores_and_logits(llama):
    inputs = prompts(5, 4)
    options = {"max_new_tokens": 5, "repetition_penalty": 1.5, "return_dict_in_generate": True}
    options |= {"output_scores": True, "output_logits": True}
    actual, expected = on_xla(llama[1], inputs, **options), llama[0].generate(**inputs, **options)
    assert_equal(actual.sequences, expected.sequences)
    for name in "scores", "logits":
        assert_close(torch.stack(actual[name]), torch.stack(expected[name]), atol=1e-3, rtol=1e-3)


def test_samples_follow_the_distribution_and_the_seed(llama):
    inputs = prompts(4)
    options = {"max_new_tokens": 3, "do_sample": True, "top_k": 4, "temperature": 3.0}

    def sample(seed):
        torch.manual_seed(seed)
        return on_xla(llama[1], inputs, num_return_sequences=600, **options).cpu()

    def frequencies(tokens):
        return torch.stack([column.bincount(minlength=96) / len(column) for column in tokens.T])

    tokens = sample(1)
    expected = llama[0].generate(**inputs, num_return_sequences=6000, **options)
    assert (frequencies(tokens) - frequencies(expected)).abs().max() < 0.07
    assert_equal(sample(1), tokens)
    assert not torch.equal(sample(2), tokens)


def test_follows_the_model():
    import peft

    pair, inputs = models(), prompts(5, 4)
    first = check(pair, inputs, max_new_tokens=6)
    for model in pair:
        with torch.no_grad():
            model.lm_head.weight.neg_()
    assert not torch.equal(check(pair, inputs, max_new_tokens=6), first)
    adapted = peft.get_peft_model(pair[0], peft.LoraConfig(init_lora_weights=False)).eval()
    pair = adapted, copy.deepcopy(adapted).to("xla")
    with_adapter = check(pair, inputs, max_new_tokens=6)
    with pair[0].disable_adapter(), pair[1].disable_adapter():
        assert not torch.equal(check(pair, inputs, max_new_tokens=6), with_adapter)


def test_with_fused_attention():
    pair = models("mistral", head_dim=16)
    pair = pair[0].half(), torch_xla_triton.ops.use_flash_attention(pair[1].half())
    check(pair, prompts(7, 4), max_new_tokens=4)


def test_a_model_on_the_cpu_decodes_as_ever(llama):
    inputs = prompts(5, 4) | {"max_new_tokens": 4}
    assert_equal(llama[0].generate(**inputs, custom_generate=decode), llama[0].generate(**inputs))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"num_beams": 2}, "beam search"),
        ("llama", {"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ("llama", {"past_key_values": transformers.DynamicCache()}, "past_key_values"),
        ("llama", {"inputs_embeds": torch.ones(1, 3, 32)}, "inputs_embeds"),
        ("llama", {"output_attentions": True}, "output_attentions"),
        ("t5", {}, "encoder-decoder"),
        ("mamba", {}, "MambaForCausalLM"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(NotImplementedError, match=message):
        on_xla(models(name)[1], prompts(3), max_new_tokens=2, **options)


def test_a_model_that_reads_on_the_host_is_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(NotImplementedError, match="reads a tensor on the host"):
        on_xla(models(rope_parameters=rope)[1], prompts(3), max_new_tokens=2)


@pytest.mark.parametrize("beams", [1, 2])
def test_plain_generate_computes_each_token_once(beams, compiled_products):
    pair, tokens = models(num_hidden_layers=1), prompts(4)["input_ids"]
    products = []

    def stop_at_the_fourth(text, scores):
        products.append(sum(compiled_products))
        compiled_products.clear()
        return text.shape[1] == 8

    options = {"max_new_tokens": 9, "min_new_tokens": 9, "num_beams": beams}
    criteria = [stop_at_the_fourth]
    actual = pair[1].generate(tokens.to("xla"), stopping_criteria=criteria, **options)
    assert criteria == [stop_at_the_fourth]
    # A graph that held the earlier tokens too would have their products as well.
    assert max(products[2:]) <= products[1] > 0
    criteria = [lambda text, scores: text.shape[1] == 8]
    assert_equal(actual, pair[0].generate(tokens, stopping_criteria=criteria, **options))


def test_plain_generate_says_once_how_to_get_this(llama):
    generate._advise.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            llama[1].generate(prompts(3)["input_ids"].to("xla"), max_new_tokens=1)
    assert sum("torch_xla_triton.decode" in str(warning.message) for warning in caught) == 1
