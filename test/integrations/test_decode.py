"""`generate()` on XLA against transformers' own loop on the CPU."""

import copy
import gc
import inspect
import threading
import warnings
import weakref

import architectures
import pytest
import torch
import transformers
from support import assert_close, assert_equal, compilations, counter, executions
from torch.utils._pytree import tree_map_only

import torch_xla_triton
from torch_xla_triton import decode
from torch_xla_triton.integrations.transformers.decoding import padding, stepper, steps

pytestmark = [
    pytest.mark.usefixtures("clean_graph", "full_precision"),
    # Only the tests that expect it may leave the fast path.
    pytest.mark.filterwarnings(r"error:generate\(\) of"),
]
sweep = pytest.mark.sweep

GROUPED, TEXT, SEQ2SEQ = architectures.GROUPED, architectures.TEXT, architectures.SEQ2SEQ
WINDOW = {"sliding_window": 5}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
# Beside those of `architectures`: name -> (the transformers class, its settings)
MORE = {
    "moshi": ("MoshiForCausalLM", GROUPED | WINDOW | {"ffn_dim": 48}),
    "llama4": (
        "Llama4ForCausalLM",
        GROUPED | {"attention_chunk_size": 5, "intermediate_size_mlp": 32, "moe_layers": []},
    ),
    "lfm2": ("Lfm2ForCausalLM", GROUPED | {"layer_types": ["conv", "full_attention"]}),
    "falcon_h1": ("FalconH1ForCausalLM", GROUPED | MAMBA2 | {"mamba_d_ssm": 64}),
    "qwen3_5": (
        "Qwen3_5ForCausalLM",
        GROUPED
        | {"layer_types": ["linear_attention", "full_attention"]}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    ),
    "gpt_neo": (
        "GPTNeoForCausalLM",
        TEXT | {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    ),
    "marian": ("MarianMTModel", SEQ2SEQ),
    "umt5": ("UMT5ForConditionalGeneration", architectures.TRANSFORMERS["t5"][1]),
}
QUICK = ["moshi", "lfm2", "t5"]
OTHERS = """
    mistral qwen2 qwen3_moe mixtral gpt_oss deepseek_v3 gemma2 phi3 gpt2 gpt_neox opt bloom falcon
    gemma3 llama4 mamba falcon_h1 qwen3_5 bart marian
""".split()  # noqa: SIM905
EXACTLY_12 = {"max_new_tokens": 12, "min_new_tokens": 12}


def pair_of(model):
    """Weights so large that each token depends on its context."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.4) if parameter.dim() > 1 else parameter.add_(0.1)
    return model.eval(), copy.deepcopy(model).to("xla")


def models(name="llama", **settings):
    torch.manual_seed(0)
    class_name, own, *_ = MORE.get(name) or architectures.TRANSFORMERS[name]
    kind = getattr(transformers, class_name)
    return pair_of(kind(kind.config_class(**own | {"tie_word_embeddings": False} | settings)))


@pytest.fixture(scope="module")
def llama():
    return models(num_hidden_layers=1)


@pytest.fixture
def without_fla(monkeypatch):
    """Qwen3.5 would take fla's kernels, which do not run on the CPU."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    for name, function in vars(modeling).items():
        if name.startswith("torch_") and name.endswith("delta_rule"):
            monkeypatch.setattr(modeling, name, inspect.unwrap(function))


def prompts(*lengths):
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    tokens = torch.randint(3, 90, mask.shape, generator=torch.Generator().manual_seed(sum(lengths)))
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


def on_xla(model, inputs, **options):
    return model.generate(**tree_map_only(torch.Tensor, lambda t: t.to("xla"), inputs), **options)


def check(pair, inputs, **options):
    actual = on_xla(pair[1], inputs, **options)
    assert actual.device.type == "xla"
    assert_equal(actual, pair[0].generate(**inputs, **options))
    return actual.cpu()


def check_outputs(pair, inputs, **options):
    options["return_dict_in_generate"] = True
    actual, expected = on_xla(pair[1], inputs, **options), pair[0].generate(**inputs, **options)
    assert_same(actual, expected)
    return actual, expected


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert actual.device.type == "xla" or not actual.dim()
        assert_close(actual, expected, atol=2e-3, rtol=2e-3)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif type(expected).__module__ == "transformers.cache_utils":
        for name in vars(expected).keys() - {"device"}:
            assert_same(getattr(actual, name), getattr(expected, name))
    else:
        assert actual == expected


def traces():
    """Grows whenever a model's Python runs on XLA."""
    return counter("xla::embedding_symint")


def cache_of(outputs):
    return next(value for value in outputs.values() if isinstance(value, transformers.Cache))


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=sweep) for name in OTHERS)])
def test_greedy_tokens_are_transformers_own(name, request):
    if name == "qwen3_5":
        request.getfixturevalue("without_fla")
    pair = models(name)
    tokens = check(pair, prompts(7, 3, 9), **EXACTLY_12)
    assert len(tokens[:, -12:].unique()) > 2
    before, traced = compilations(), traces()
    inputs = prompts(6, 13, 2, 5)
    if name == "t5":  # As from Seq2SeqTrainer.
        inputs["labels"] = inputs["input_ids"][:, :3]
    check(pair, inputs, max_new_tokens=20, min_new_tokens=20)
    # An encoder-decoder makes its first tokens on the device, at the batch's true size.
    assert compilations() <= before + 1
    assert traces() == traced


@sweep
@pytest.mark.parametrize("name", ["gemma3", "gpt2", "mamba", "falcon_h1", "t5", "bart", "umt5"])
def test_beams_and_caches_of_other_architectures(name):
    pair = models(name)
    check_outputs(pair, prompts(7, 3, 9), num_beams=2, output_scores=True, max_new_tokens=6)
    check_outputs(pair, prompts(6), max_new_tokens=11)


def test_compilations_do_not_grow(llama):
    check(llama, prompts(5, 4), max_new_tokens=3)
    before, runs = compilations(), executions()
    for length, count in (9, 2), (17, steps.RUN + 1), (30, 65):
        check(llama, prompts(length, 2), max_new_tokens=count)
    assert compilations() == before
    assert executions() - runs < 30


@sweep
def test_a_full_cache_grows(monkeypatch):
    monkeypatch.setattr(stepper, "_FIRST_ROOM", 4)
    monkeypatch.setattr(padding, "_FREE_TOKENS", 1)
    check_outputs(models("mistral"), prompts(5), max_new_tokens=70, min_new_tokens=70)


def test_a_text_beyond_the_context_raises():
    _, model = models("gpt2", n_positions=12, n_layer=1)
    with pytest.raises(RuntimeError, match="embedding: index 12 is out of bounds for size 12"):
        on_xla(model, prompts(5), max_new_tokens=9, min_new_tokens=9).cpu()
    assert on_xla(model, prompts(5), max_new_tokens=8, min_new_tokens=8).cpu().shape == (1, 13)


@sweep
def test_a_text_may_fill_the_context():
    check(models("gpt2", n_positions=22), prompts(5, 3), max_new_tokens=17, min_new_tokens=17)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8, "suppress_tokens": [11], "forced_eos_token_id": 2},
        {"no_repeat_ngram_size": 1, "bad_words_ids": [[5], [7, 9]], "sequence_bias": [[[8], 3.0]]},
        {"prefix_allowed_tokens_fn": lambda row, tokens: list(range(len(tokens), 40))},
        {"watermarking_config": transformers.WatermarkingConfig(bias=3.0)},
        {"max_new_tokens": 1},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 2},
        {"custom_generate": decode},
        pytest.param({"use_cache": False}, marks=sweep),
        pytest.param({"begin_suppress_tokens": range(60), "renormalize_logits": True}, marks=sweep),
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(llama, options):
    check(llama, prompts(5, 4), **{"max_new_tokens": 14} | options)


def test_synthid(llama):
    watermark = transformers.SynthIDTextWatermarkingConfig(ngram_len=2, keys=[5, 11, 70])
    check(llama, prompts(5, 4), max_new_tokens=8, watermarking_config=watermark)


def test_beams(llama):
    options = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 9}
    check_outputs(llama, prompts(5), output_scores=True, output_logits=True, **options)
    before = compilations()
    check(llama, prompts(5), **options | {"max_new_tokens": 20, "length_penalty": 2.0})
    assert compilations() == before


class Collector(transformers.generation.BaseStreamer):
    def __init__(self):
        self.pieces = []

    def put(self, value):
        self.pieces.append(value.tolist())

    def end(self):
        self.pieces.append("end")


def test_stop_tokens_and_streamers(llama):
    inputs = prompts(5, 4)
    free = llama[0].generate(**inputs, **EXACTLY_12)
    options = {"max_new_tokens": 20, "eos_token_id": [int(free[0, 7]), int(free[1, 10])]}
    streamers = Collector(), Collector()
    arguments = options | {"streamer": streamers[0]}
    thread = threading.Thread(target=on_xla, args=(llama[1], inputs), kwargs=arguments)
    thread.start()
    thread.join()
    assert llama[0].generate(**inputs, streamer=streamers[1], **options).shape[1] <= 11
    assert streamers[0].pieces == streamers[1].pieces
    check_outputs(llama, inputs, **options)


def test_stop_strings_and_token_healing(llama, monkeypatch):
    from tokenizers import Tokenizer, decoders
    from tokenizers.models import BPE

    vocabulary = {chr(33 + token): token for token in range(94)} | {"ab": 94, "ac": 95}
    letters = Tokenizer(BPE(vocabulary, []))
    letters.decoder = decoders.Fuse()
    special = {"pad_token": "!", "bos_token": '"'}
    tokenizer = transformers.TokenizersBackend(tokenizer_object=letters, **special)
    inputs, options = prompts(5, 4), {"max_new_tokens": 20, "tokenizer": tokenizer}
    free = llama[0].generate(**inputs, **EXACTLY_12)
    for model in llama:
        strings = [tokenizer.decode(row[7:9]) for row in free]
        monkeypatch.setattr(model.generation_config, "stop_strings", strings)
    assert check(llama, inputs, custom_generate=decode, **options).shape[1] <= 9
    monkeypatch.undo()
    inputs = dict(tokenizer(["Quiz", "Tuna"], return_tensors="pt", return_token_type_ids=False))
    check(llama, inputs, token_healing=True, **options)


@pytest.mark.parametrize(("custom", "device"), [(None, "xla"), (decode, "cpu")])
def test_a_users_rules_get_tensors_on_their_device(llama, custom, device):
    def rules_on(device):
        bias, ends = torch.linspace(0, 9, 96).to(device), torch.arange(85, 96).to(device)
        return {
            "logits_processor": [lambda tokens, scores: scores + bias],
            "stopping_criteria": [lambda tokens, scores: (tokens[:, -1:] == ends).any(1)],
            "max_new_tokens": 9,
        }

    actual = on_xla(llama[1], prompts(5, 4), custom_generate=custom, **rules_on(device))
    assert_equal(actual, llama[0].generate(**prompts(5, 4), **rules_on("cpu")))


def test_scores_and_logits(llama):
    options = {"output_scores": True, "output_logits": True, "repetition_penalty": 1.5}
    check_outputs(llama, prompts(5, 4), max_new_tokens=5, **options)


@sweep
def test_hidden_states(llama):
    check_outputs(llama, prompts(5, 4), max_new_tokens=4, output_hidden_states=True)


def test_sampling(llama):
    inputs, options = prompts(4), {"max_new_tokens": 3, "do_sample": True, "top_k": 4}

    def sample(seed, **more):
        torch.manual_seed(seed)
        return on_xla(llama[1], inputs, num_return_sequences=500, **options | more).cpu()

    def frequencies(tokens):
        return torch.stack([column.bincount(minlength=96) / len(column) for column in tokens.T])

    first, before = sample(1, top_p=0.5, temperature=0.5), compilations()
    for settings in {"temperature": 3.0, "top_p": 0.7}, {}:
        tokens = sample(1, **settings)
        expected = llama[0].generate(**inputs, num_return_sequences=3000, **options | settings)
        assert (frequencies(tokens) - frequencies(expected)).abs().max() < 0.09
        assert not torch.equal(tokens, first)
    assert_equal(sample(1), tokens)
    assert not torch.equal(sample(2), tokens)
    assert compilations() == before


def test_samples_on_the_cpu_follow_the_devices_random_state(llama):
    options = {"max_new_tokens": 9, "do_sample": True, "typical_p": 0.9, "temperature": 3.0}
    torch.manual_seed(1)
    state = torch.get_rng_state()
    first, second = (on_xla(llama[1], prompts(5, 4), **options).cpu() for _ in range(2))
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert_equal(on_xla(llama[1], prompts(5, 4), **options), first)


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=sweep) for name in ("gemma3", "moshi", "lfm2"))]
)
def test_a_conversation_goes_on(llama, name):
    pair = llama if name == "llama" else models(name)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True}
    tokens, given = prompts(3)["input_ids"], [None, None]
    for turn in range(4):
        before = compilations()
        actual = pair[1].generate(tokens.to("xla"), past_key_values=given[1], **options)
        expected = pair[0].generate(tokens, past_key_values=given[0], **options)
        assert_equal(actual.sequences, expected.sequences)
        assert turn < 2 or name != "llama" or compilations() == before
        assert given[1] in (None, cache_of(actual))
        given = cache_of(expected), cache_of(actual)
        tokens = torch.cat([expected.sequences, prompts(2 + turn)["input_ids"]], 1)
    assert_same(given[1], given[0])


def test_inputs_embeds(llama):
    inputs = prompts(5, 4)
    inputs["inputs_embeds"] = llama[0].get_input_embeddings()(inputs.pop("input_ids"))
    check(llama, inputs, max_new_tokens=9)


def vision_models(name):
    torch.manual_seed(0)
    if name == "llava":
        settings = {"vision_config": architectures.IMAGE | {"model_type": "clip_vision_model"}}
        config = transformers.LlavaConfig(
            text_config=GROUPED | {"num_hidden_layers": 1}, image_token_id=95, **settings
        )
        return pair_of(transformers.LlavaForConditionalGeneration(config))
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "window_size": 8}
    config = transformers.Qwen2_5_VLConfig(
        text_config=GROUPED | {"rope_parameters": rope}, vision_config=vision, image_token_id=95
    )
    return pair_of(transformers.Qwen2_5_VLForConditionalGeneration(config))


@pytest.mark.parametrize("name", ["llava", pytest.param("qwen2_5_vl", marks=sweep)])
def test_images(name):
    pair, counts = vision_models(name), []
    for length, new in (20, 4), (23, 13), (25, 20):
        inputs, before = prompts(length, length - 1), compilations()
        inputs["input_ids"][:, 2:18] = 95
        if name == "llava":
            inputs["pixel_values"] = torch.randn(2, 3, 32, 32)
        else:
            inputs["pixel_values"] = torch.randn(128, 24)
            inputs["image_grid_thw"] = torch.tensor([[1, 8, 8]] * 2)
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == 95).long()
        check(pair, inputs, max_new_tokens=new, suppress_tokens=[95])
        counts.append(compilations() - before)
    assert counts[2] <= (0 if name == "llava" else counts[0] // 2)


@sweep
def test_whisper():
    pair = models("whisper", begin_suppress_tokens=[5], max_target_positions=24)
    check(pair, {"input_features": torch.randn(3, 8, 20)}, **EXACTLY_12)
    check(pair, {"input_features": torch.randn(3, 8, 20)}, num_beams=2, **EXACTLY_12)


@pytest.mark.parametrize("kind", ["dynamic", pytest.param("longrope", marks=sweep)])
def test_rope_that_changes_with_the_length(kind):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e2}
    if kind == "longrope":
        rope |= {"original_max_position_embeddings": 10}
        rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    context = 10 if kind == "dynamic" else 40
    pair = models(rope_parameters=rope, max_position_embeddings=context, num_hidden_layers=1)
    for count in 12, 12, 3:
        check(pair, prompts(5), max_new_tokens=count, min_new_tokens=count)
    before = compilations()
    check(pair, prompts(5), max_new_tokens=24, min_new_tokens=24)
    assert compilations() <= before + 3


def test_follows_the_model():
    import peft

    pair, inputs = models(num_hidden_layers=1), prompts(5, 4)
    config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    pair = pair_of(peft.get_peft_model(pair[0], config))
    first, before = check(pair, inputs, max_new_tokens=6), compilations()
    for model in pair:
        head = model.get_output_embeddings().weight
        head.data.copy_(-head.cpu())
    assert not torch.equal(second := check(pair, inputs, max_new_tokens=6), first)
    assert compilations() <= before + 1
    with pair[0].disable_adapter(), pair[1].disable_adapter():
        assert not torch.equal(check(pair, inputs, max_new_tokens=6), second)
    alive = weakref.ref(pair[1].get_base_model())
    del pair, model, head
    gc.collect()
    assert alive() is None


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(
    ("name", "method"),
    [
        pytest.param("llama", "PromptTuning", marks=sweep),
        pytest.param("llama", "PrefixTuning", marks=sweep),
        pytest.param("gpt2", "PromptTuning", marks=sweep),
        pytest.param("t5", "PromptTuning", marks=sweep),
        pytest.param("t5", "PrefixTuning", marks=sweep),
    ],
)
def test_learned_prompts(name, method):
    import peft

    task = "SEQ_2_SEQ_LM" if name == "t5" else "CAUSAL_LM"
    config = getattr(peft, f"{method}Config")(task_type=task, num_virtual_tokens=3)
    model = models(name, **{"num_decoder_layers": 2} if name == "t5" else {})[0]
    pair = pair_of(peft.get_peft_model(model, config))
    check(pair, prompts(5, 4), max_new_tokens=6, min_new_tokens=6)
    before = compilations()
    check(pair, prompts(5, 4), max_new_tokens=20, min_new_tokens=20)
    assert compilations() <= before + 1


@sweep
def test_autocast_holds_in_every_step():
    _, model = models()
    model.lm_head.register_forward_hook(lambda *call: call[-1] * (call[-1].dtype != torch.bfloat16))
    with torch.autocast("xla", torch.bfloat16), torch.inference_mode():
        tokens = on_xla(model, prompts(5), max_new_tokens=4, custom_generate=decode)
    assert tokens[0, 5:].tolist() == [0] * 4


@sweep
def test_with_fused_attention():
    pair = models("mistral", head_dim=16)
    pair = pair[0].half(), torch_xla_triton.ops.use_flash_attention(pair[1].half())
    check(pair, prompts(7, 4), max_new_tokens=4)


def test_a_model_on_the_cpu_decodes_as_ever(llama):
    inputs = prompts(5, 4) | {"max_new_tokens": 4}
    assert_equal(llama[0].generate(**inputs, custom_generate=decode), llama[0].generate(**inputs))


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(each.message) for each in caught if "generate() of" in str(each.message)]


def test_a_hook_sees_each_call_at_its_true_sizes():
    pair, seen = models(num_hidden_layers=1), {"cpu": [], "xla": []}

    def steer(module, args, output):
        seen[output.device.type].append(output.shape)
        return torch.cat([output[:, :-1], output[:, -1:].flip(2)], 1)

    for model in pair:
        model.model.norm.register_forward_hook(steer)
    [message] = warnings_of(lambda: check(pair, prompts(5, 4, 2), max_new_tokens=4))
    assert "model.norm has a forward hook" in message
    before = compilations()
    assert not warnings_of(lambda: check(pair, prompts(5, 4, 2), **EXACTLY_12))
    assert compilations() <= before + 2
    assert seen["xla"] == seen["cpu"]


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (-1) ** self.calls


class Reading(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("sign", torch.ones(()))

    def forward(self, x):
        return x * self.sign.item()


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(Counting, "it changes model.*calls"), pytest.param(Reading, "reads a tensor", marks=sweep)],
)
def test_a_module_that_cannot_be_recorded(kind, cause):
    pair = models(num_hidden_layers=1)
    for model, device in zip(pair, ("cpu", "xla"), strict=True):
        model.model.norm = kind().to(device)
    with pytest.warns(UserWarning, match=f"traces the model again.*{cause}"):
        check(pair, prompts(5, 4), max_new_tokens=4)
    for model in pair if kind is Reading else ():
        model.model.norm.sign.neg_()
    check(pair, prompts(5, 4), max_new_tokens=4)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("llama", {"prompt_lookup_num_tokens": 2}, "assisted generation"),
        pytest.param("gpt_neo", {}, "not known to give the same logits", marks=sweep),
        pytest.param("bloom", {"output_attentions": True}, "output_attentions", marks=sweep),
    ],
)
def test_the_plain_loop_says_why_once(name, options, cause):
    pair = models(name, **{"num_hidden_layers": 1} if name == "llama" else {})
    options = options | {"max_new_tokens": 2}
    messages = warnings_of(lambda: [check_outputs(pair, prompts(6), **options) for _ in range(2)])
    assert len(messages) == 1
    assert cause in messages[0]


def test_the_plain_call_takes_over_midway(llama, monkeypatch):
    def forgetting(model):
        prepare = model.prepare_inputs_for_generation

        def wrapper(tokens, **kwargs):
            inputs = prepare(tokens, **kwargs)
            if tokens.shape[1] >= 8:
                inputs["attention_mask"] = inputs["attention_mask"].clone()
                inputs["attention_mask"][:, 2] = 0
            return inputs

        monkeypatch.setitem(vars(model), "prepare_inputs_for_generation", wrapper)

    for model in llama:
        forgetting(model)
    with pytest.warns(UserWarning, match="compiles for every token.*attention mask changes"):
        check(llama, prompts(5, 4), max_new_tokens=5)
