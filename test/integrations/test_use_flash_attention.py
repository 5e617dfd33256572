"""transformers models with use_flash_attention, against their own attention on the CPU."""

import copy

import architectures
import pytest
import torch
import torch_xla
import torch_xla.debug.metrics as metrics
from attention_reference import relative_error
from support import counter, pending_hlo

from torch_xla_triton.integrations.transformers import releases
from torch_xla_triton.ops import use_flash_attention

transformers = pytest.importorskip("transformers")

LENGTH = 24
TOLERANCE = 1e-2
TOKENS = torch.randint(32, (2, LENGTH), generator=torch.Generator().manual_seed(0))
PACKED_POSITIONS = torch.cat([torch.arange(10), torch.arange(LENGTH - 10)]).expand(2, -1)


def build(family="Llama", **overrides):
    """Returns a float32 model on the CPU, and its float16 copy on XLA with flash attention."""
    config = getattr(transformers, f"{family}Config")(
        vocab_size=32,
        hidden_size=128,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        initializer_range=0.1,
        **overrides,
    )
    torch.manual_seed(0)
    reference = transformers.AutoModel.from_config(config).eval()
    return reference, use_flash_attention(copy.deepcopy(reference).half().to("xla"))


def run(model, tokens=TOKENS, **inputs):
    inputs = {
        name: value.to(model.device) if isinstance(value, torch.Tensor) else value
        for name, value in inputs.items()
    }
    return model(tokens.to(model.device), **inputs).last_hidden_state


def padding_mask():
    mask = torch.ones_like(TOKENS)
    mask[0, :7] = 0
    mask[1, -5:] = 0
    return mask


@torch.no_grad()
def assert_same_output(reference, model, **inputs):
    assert relative_error(run(model, **inputs), run(reference, **inputs)) < TOLERANCE


def test_gradients():
    reference, model = build()
    output_grad = torch.randn(2, LENGTH, 128)
    run(reference).backward(output_grad)
    run(model).backward(output_grad.half().to("xla"))
    torch_xla.sync()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert relative_error(actual.grad, expected.grad) < TOLERANCE


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("inputs", [{}, {"attention_mask": padding_mask()}], ids=["plain", "pad"])
def test_training_step_reads_nothing_on_the_host(use_cache, inputs):
    _, model = build()
    torch_xla.sync(wait=True)
    metrics.clear_all()
    run(model.train(), use_cache=use_cache, **inputs).sum().backward()
    assert metrics.metric_data("ExecuteTime") is None
    assert not metrics.executed_fallback_ops()


def test_padding():
    assert_same_output(*build(), attention_mask=padding_mask())


def test_padding_in_an_encoder():
    assert_same_output(*build("Bert"), attention_mask=padding_mask())


def test_sliding_window():
    assert_same_output(*build("Mistral", sliding_window=5), use_cache=False)


def test_packed_sequences():
    assert_same_output(*build(), position_ids=PACKED_POSITIONS, use_cache=False)


def test_packed_sequences_in_an_encoder():
    assert_same_output(*build("Bert"), position_ids=PACKED_POSITIONS)


def test_packed_sequences_in_chunks():
    sizes = {"attention_chunk_size": 4, "intermediate_size_mlp": 32, "moe_layers": []}
    assert_same_output(
        *build("Llama4Text", **sizes), position_ids=PACKED_POSITIONS, use_cache=False
    )


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packed_sequences_through_a_view_of_the_mask_or_dynamo(fresh_compiler, family, is_compiled):
    reference, _ = architectures.build(family, use_cache=False, initializer_range=0.2)
    model = use_flash_attention(copy.deepcopy(reference)).half().to("xla")
    inputs = {
        "input_ids": torch.randint(3, 96, (1, 12)),
        "position_ids": torch.arange(12)[None] % 5,
    }
    model = torch.compile(model, fullgraph=True) if is_compiled else model
    with torch.no_grad():
        logits = model(**{name: tensor.to("xla") for name, tensor in inputs.items()}).logits
        assert relative_error(logits, reference(**inputs).logits) < TOLERANCE


def test_packed_sequences_with_a_cache_are_refused():
    with pytest.raises(ValueError, match="use_cache=False"):
        run(build()[1], position_ids=PACKED_POSITIONS, use_cache=True)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("static", [False, True])
def test_queries_follow_the_cache(static):
    reference, model = build()
    if static:
        cache = transformers.StaticCache(model.config, max_cache_len=LENGTH + 6)
    else:
        cache = transformers.DynamicCache(config=model.config)
    names = "past_key_values", releases.cache_argument(model.forward), "past_key_values"
    parts = zip(TOKENS.split([15, 8, 1], 1), names, strict=True)
    steps = [run(model, tokens, **{name: cache}) for tokens, name in parts]
    assert relative_error(torch.cat(steps, 1), run(reference)) < TOLERANCE


def test_switching_back():
    reference, model = build()
    model.set_attn_implementation("sdpa")
    assert_same_output(reference, model, position_ids=PACKED_POSITIONS, use_cache=True)


def test_cumulative_lengths():
    reference, model = build()
    ends = torch.tensor([0, 10, LENGTH, LENGTH + 10, 2 * LENGTH])
    actual = run(model, position_ids=PACKED_POSITIONS, cu_seq_lens_q=ends)
    expected = run(reference, position_ids=PACKED_POSITIONS, use_cache=False)
    assert relative_error(actual.detach(), expected.detach()) < TOLERANCE


@pytest.mark.parametrize("window", [None, 5])
def test_packed_sequences_make_no_table_and_read_nothing(clean_graph, window):
    reference, model = build("Mistral", sliding_window=window)
    metrics.clear_all()
    output = run(model, position_ids=PACKED_POSITIONS, use_cache=False)
    assert metrics.metric_data("ExecuteTime") is None
    assert f"{LENGTH},{LENGTH}]" not in pending_hlo(output)
    expected = run(reference, position_ids=PACKED_POSITIONS, use_cache=False)
    assert relative_error(output.detach(), expected.detach()) < TOLERANCE


FAMILIES = {
    "gpt2": {},
    "bert": {},
    "t5": {},
    "phi3": {"sliding_window": 7},
    "gemma2": {"attn_logit_softcapping": 0.05, "initializer_range": 0.2},
    "gemma3": {},
    "gpt_oss": {},
    "modernbert": {},
}


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("t5", "gemma2") else pytest.param(name, marks=pytest.mark.sweep)
        for name in FAMILIES
    ],
)
def test_families_match_their_own_eager_attention(clean_graph, name):
    reference, inputs = architectures.build(name, attn_implementation="eager", **FAMILIES[name])
    model = use_flash_attention(architectures.on_xla(reference).half())
    architectures.assert_same_pass(reference, model, inputs, tolerance=2e-2)
    assert not counter("TritonAttentionFallbacks")


def test_training_with_dropout():
    model, inputs = architectures.build("gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0.5)
    model = use_flash_attention(model).to("xla").train()
    with torch.autocast("xla", torch.bfloat16):
        first, second = (architectures.gradients(model, inputs, "xla") for _ in range(2))
    assert first[0] != second[0] and first[0] == pytest.approx(second[0], rel=0.05)
    assert second[1].isfinite().all() and second[1].any()


def test_model_with_its_own_attention_is_refused():
    config = transformers.BloomConfig(vocab_size=32, hidden_size=128, n_layer=1, n_head=2)
    with pytest.raises(NotImplementedError, match="BloomModel cannot use"):
        use_flash_attention(transformers.BloomModel(config))


def test_a_decoder_with_unknown_arguments_warns():
    reference, _ = build()

    def forward(input_ids, attention_mask=None, position_ids=None, memory=None, use_cache=None):
        raise NotImplementedError

    reference.forward = forward
    with pytest.warns(UserWarning, match="cannot find the tokens and the cache.*LlamaModel"):
        use_flash_attention(reference)


def test_a_model_that_keeps_its_attention_is_refused():
    reference, _ = build()
    reference.set_attn_implementation = lambda name: None
    with pytest.raises(NotImplementedError, match="has kept 'sdpa'"):
        use_flash_attention(reference)


@pytest.mark.parametrize("version", ["4.57.6", "5.9.0"])
def test_an_old_release_is_refused(monkeypatch, version):
    reference, _ = build()
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(RuntimeError, match=f"needs transformers 5.17 or later, but {version}"):
        use_flash_attention(reference)


def test_other_modules_are_refused():
    with pytest.raises(TypeError, match="not a transformers model"):
        use_flash_attention(torch.nn.Linear(2, 2))
