"""A model as a tree of modules: built from its config alone, and linked by what its own forward does."""

import json

import pytest
import torch

from nybble import LLM, CheckpointError, SamplingParams
from nybble.engine.startup import cache_specs
from nybble.kernels.reference.backend import ReferenceBackend
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.source import open_source
from nybble.models.families import build_model, config_of
from nybble.models.layers.decoder import DecoderLayer
from nybble.models.layers.linear import Linear
from nybble.models.layers.op import Op
from nybble.quant.footprint import footprint_of_config
from nybble.quant.load import Loader
from tests.kernels.inputs import make_batch
from tests.models.configs import CONFIGS, write_family
from tests.tiny import (
    EXACT,
    copy_of,
    edit_json,
    load_oracle,
    oracle_greedy,
    random_tokens,
    relative_error,
    tokens_of,
)


def loader_of(folder, quantization=None):
    checkpoint = Checkpoint(open_source(folder))
    return Loader(checkpoint, config_of(checkpoint.config, "model"), ReferenceBackend(), quantization)


def links_of(folder):
    """Within the last layer: which op feeds which linear layer, and which of those leave split-K partials."""
    loader = loader_of(folder)
    loader.load()
    modules = dict(loader.model.model.layers[-1].named_modules())
    linears = {name: module for name, module in modules.items() if isinstance(module, Linear)}
    feeds = {
        name: fed
        for name, module in modules.items()
        for fed, linear in linears.items()
        if isinstance(module, Op) and module.next_weight is linear.weight
    }
    return feeds, {name for name, linear in linears.items() if linear.leaves_partials}


@pytest.fixture
def with_forward(monkeypatch):
    return lambda forward: monkeypatch.setattr(DecoderLayer, "forward", forward)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_config_alone_gives_the_size_of_its_checkpoint(tmp_path, name, quantization):
    folder = write_family(tmp_path, name, dtype=torch.bfloat16, tokenizer=False)
    model = build_model(config_of(json.loads((folder / "config.json").read_text()), name))
    assert all(parameter.is_meta for parameter in model.parameters()) and not list(model.buffers())
    sized, stored = footprint_of_config(model, ReferenceBackend(), quantization), loader_of(folder, quantization)
    assert sized.num_weights == stored.footprint.num_weights
    assert sized.num_bytes == pytest.approx(stored.footprint.num_bytes, rel=0.01)


def test_a_llama_layer_is_linked_at_both_ends_of_every_gemm(tiny):
    feeds, leaves_partials = links_of(tiny)
    assert feeds == {
        "input_layernorm": "self_attn.qkv_proj",
        "self_attn.attn": "self_attn.o_proj",
        "post_attention_layernorm": "mlp.gate_up_proj",
        "mlp.act_fn": "mlp.down_proj",
    }
    assert leaves_partials == set(feeds.values())


def test_an_output_with_two_readers_is_made_for_neither(tmp_path):
    feeds, leaves_partials = links_of(write_family(tmp_path, "qwen3.5-moe"))
    assert "post_attention_layernorm" not in feeds and "mlp.gate" not in leaves_partials
    assert feeds["self_attn.output_gate"] == "self_attn.o_proj" and "self_attn.attn" not in feeds


def test_a_layer_may_use_torchs_own_ops(tiny, with_forward):
    def forward(self, x, batch):
        x = x + self.self_attn(self.input_layernorm(x), batch) * 2 / 2
        return x + self.mlp(torch.clone(self.post_attention_layernorm(x)))

    with_forward(forward)
    feeds, leaves_partials = links_of(tiny)
    assert "post_attention_layernorm" not in feeds and "self_attn.o_proj" not in leaves_partials
    llm = LLM(tiny, **EXACT | {"backend": "cpu"})
    prompts = [random_tokens(9)]
    assert tokens_of(llm.generate(prompts, SamplingParams(temperature=0))) == oracle_greedy(tiny, prompts, 16)
    assert llm.stats()["num_replayed_steps"]


def test_a_sum_that_the_kernels_cannot_make_is_refused_at_load(tiny, with_forward):
    def parallel(self, x, batch):
        return x + self.self_attn(self.input_layernorm(x), batch) + self.mlp(self.post_attention_layernorm(x))

    with_forward(parallel)
    with pytest.raises(TypeError, match="Read it before the sum"):
        LLM(tiny, **EXACT)


def test_embeddings_may_take_the_place_of_tokens(tiny):
    loader, embeds = loader_of(tiny), torch.randn(7, 64, generator=torch.Generator().manual_seed(0))
    loader.load()
    model = loader.model
    model.attach([model.backend.new_cache(spec, 2, 16) for spec in cache_specs(model, "float32")], [], 16)
    logits = model.logits(model(make_batch([(0, 7)], [[1]], 16, torch.device("cpu")), embeds))
    with torch.no_grad():
        assert relative_error(logits, load_oracle(tiny)(inputs_embeds=embeds[None]).logits[0]) < 1e-4


@pytest.mark.parametrize("change", [{"num_hidden_layers": 10**6}, {"hidden_size": 2**70}])
def test_an_absurd_size_is_refused_before_the_tree_is_built(tiny, tmp_path, change):
    edit_json(copy_of(tiny, tmp_path) / "config.json", **change)
    with pytest.raises(CheckpointError, match="up to"):
        LLM(tmp_path, **EXACT)
