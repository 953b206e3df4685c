"""Lines from model cards and vLLM's recipes, seen by what `nybble serve` would be started with."""

import json
import shlex
from dataclasses import fields

import pytest

from nybble import OptionError
from nybble.app.cli.serve import ServerOptions
from nybble.app.vllm_options import table, translation
from nybble.engine.lora_request import LoRARequest
from nybble.engine.options import EngineOptions
from tests.app.box.command_line import run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
TOOLS = "--enable-auto-tool-choice --tool-call-parser"
MISTRAL = "--tokenizer_mode mistral --config_format mistral --load_format mistral"

# What follows `vllm serve`, and every engine option that it sets.
SERVED = {
    "openai/gpt-oss-20b": {},
    f"openai/gpt-oss-20b {TOOLS} openai": {},
    f"HuggingFaceTB/SmolLM3-3B {TOOLS}=hermes": {},
    f"ibm-granite/granite-3.2-2b-instruct {TOOLS} granite": {},
    f"mistralai/Ministral-3-8B-Reasoning-2512 {MISTRAL} {TOOLS} mistral --reasoning-parser mistral": {},
    "meta-llama/Llama-3.1-8B-Instruct --tensor-parallel-size 1 --disable-log-requests": {},
    "Qwen/Qwen3-8B --enable-reasoning --reasoning-parser deepseek_r1": {},
    "microsoft/Phi-4-mini-instruct --host 0.0.0.0 --max-model-len 4000": {"max_model_len": 4000},
    "Qwen/Qwen3.5-9B --max-model-len 262144 --reasoning-parser qwen3": {"max_model_len": 262144},
    "Qwen/Qwen3.6-27B-FP8 --language-model-only --reasoning-parser qwen3 --enable-prefix-caching": {
        "language_model_only": True
    },
    "Qwen/Qwen3-8B --max-num-batched-tokens 16384 --gpu-memory-utilization 0.8": {
        "max_num_batched_tokens": 16384,
        "gpu_memory_utilization": 0.8,
    },
    f"Qwen/Qwen3-8B --rope-scaling '{json.dumps(YARN)}' --max-model-len 128K": {
        "hf_overrides": {"rope_scaling": YARN},
        "max_model_len": 131072,
    },
    "Qwen/Qwen3.8-27B --max-model-len 1010000 "
    """--hf-overrides '{"text_config": {"max_position_embeddings": 1010000}}'""": {
        "hf_overrides": {"text_config": {"max_position_embeddings": 1010000}},
        "max_model_len": 1010000,
    },
    "Qwen/Qwen3-8B --hf-overrides.rope_scaling.factor 2 --hf_overrides.rope_scaling.rope_type=yarn --rope-theta 1e6": {
        "hf_overrides": {"rope_scaling": {"factor": 2, "rope_type": "yarn"}, "rope_theta": 1e6}
    },
    "--model TheBloke/Mistral-7B-v0.1-AWQ --quantization awq --dtype half": {"quantization": "awq", "dtype": "float16"},
    "Qwen/Qwen2.5-7B-Instruct-AWQ -q awq_marlin --max-model-len=32k": {"quantization": "awq", "max_model_len": 32000},
    "Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4 -q=gptq_marlin -tp 1 -pp=1 --dtype auto": {"quantization": "gptq"},
    "nvidia/Llama-3.1-8B-Instruct-FP8 --quantization modelopt --kv-cache-dtype fp8_e4m3": {
        "quantization": "modelopt",
        "kv_cache_dtype": "fp8",
    },
    "unsloth/Llama-3.2-3B-Instruct-bnb-4bit --load-format bitsandbytes": {"quantization": "bitsandbytes"},
    "google/gemma-4-26B-A4B-it --quantization int8_per_channel_weight_only": {"quantization": "int8"},
    "unsloth/Qwen3-0.6B-GGUF:Q4_K_M --tokenizer Qwen/Qwen3-0.6B": {"tokenizer": "Qwen/Qwen3-0.6B"},
    """google/gemma-4-31B-it --no-enable-prefix-caching --limit-mm-per-prompt '{"image": 0, "audio": 0}'""": {
        "enable_prefix_caching": False,
        "limit_mm_per_prompt": {"image": 0, "audio": 0},
    },
    "google/gemma-3-4b-it --limit_mm_per_prompt image=0,video=0 --dtype bf16": {
        "dtype": "bfloat16",
        "limit_mm_per_prompt": {"image": 0, "video": 0},
    },
    "google/gemma-4-E4B-it --limit-mm-per-prompt.image 4": {"limit_mm_per_prompt": {"image": 4}},
    "Qwen/Qwen3-32B --data-parallel-size 1 --block-size 256 --async-scheduling --seed 42 --swap-space 0": {
        "block_size": 256,
        "async_scheduling": True,
        "seed": 42,
        "swap_space": 0,
    },
    "nvidia/Qwen3.6-35B-A3B-NVFP4 --moe-backend marlin --enable-chunked-prefill --load-format fastsafetensors "
    "--attention-backend FLASHINFER --trust-remote-code": {
        "attention_backend": "flashinfer",
        "trust_remote_code": True,
    },
    "openai/gpt-oss-20b -cc.pass_config.fuse_rope_kvcache=True -O3 --cudagraph-capture-sizes 1 2 4 --max_num_seqs 8": {
        "max_num_seqs": 8
    },
    """org/model --speculative-config '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'""": {
        "speculative_model": "ngram",
        "num_speculative_tokens": 5,
    },
    "Qwen/Qwen3-8B -sc.model Qwen/Qwen3-0.6B --speculative_config.num_speculative_tokens=3 -sc.method draft_model": {
        "speculative_model": "Qwen/Qwen3-0.6B",
        "num_speculative_tokens": 3,
    },
    """Qwen/Qwen3.5-4B --speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""": {
        "speculative_model": "mtp",
        "num_speculative_tokens": 2,
    },
    """org/model -sc '{"model": "org/head", "method": "eagle3"}'""": {"speculative_model": "org/head"},
    "google/gemma-4-E2B-it -sc.method mtp -sc.model org/assistant": {"speculative_model": "org/assistant"},
    "org/model -sc.method ngram -sc.model [ngram]": {"speculative_model": "ngram"},
    "org/model --speculative-model [ngram] --ngram-prompt-lookup-max 4 --use-v2-block-manager": {
        "speculative_model": "ngram"
    },
    """Qwen/Qwen3.5-4B --default-chat-template-kwargs '{"enable_thinking": false}' --max-model-len -1""": {
        "default_chat_template_kwargs": {"enable_thinking": False}
    },
    """Qwen/Qwen3-4B --generation-config vllm --override-generation-config '{"temperature": 0.6}'""": {
        "generation_config": "vllm",
        "override_generation_config": {"temperature": 0.6},
    },
    "org/model --revision v1.0 --download-dir /data --max-model-len auto --device cpu --no-enforce-eager": {
        "revision": "v1.0",
        "download_dir": "/data",
        "backend": "cpu",
    },
    "org/model --gpu-memory-utilization 0.9 --kv-cache-memory-bytes 2G": {"kv_cache_memory": 2 * 2**30},
    "--enable-chunked-prefill True --enforce-eager org/model --num-gpu-blocks-override 9 --no-enable-lora": {
        "enforce_eager": True,
        "num_blocks": 9,
    },
    """--lora-modules a=one '{"name": "b", "path": "two"}' org/model --max-loras 2 --max-cpu-loras 8""": {
        "enable_lora": True,
        "lora_modules": (LoRARequest("a", 1, "one"), LoRARequest("b", 2, "two")),
        "max_loras": 2,
    },
}
REFUSED = {
    "Qwen/Qwen3-32B --tensor-parallel-size 2": "--tensor-parallel-size 2: .*one device.*--quantization int4",
    "mistralai/Mixtral-8x7B-Instruct-v0.1 --tensor-parallel 2": "--tensor-parallel-size 2",
    "Qwen/Qwen3.5-122B-A10B-FP8 -dp 4 --enable-expert-parallel": "--data-parallel-size 4",
    "org/model --nnodes 2 --node-rank 1 --headless": "--nnodes 2, --node-rank 1, --headless: ",
    """org/model -sc '{"model": "org/head", "method": "medusa", "num_speculative_tokens": 3}'""": "medusa: .*ngram",
    "org/model -sc.method eagle3": "eagle3 needs a model",
    "org/model --speculative-model eagle3": "the folder of an EAGLE-3 head",
    "org/model -sc.method mtp --speculative-model none": "--speculative-model is given twice",
    "org/model -sc.method ngram --speculative-model org/draft": "--speculative-model is given twice",
    "org/model -sc.method draft_model": "needs a model",
    "org/model -sc.num_speculative_token 3": "Did you mean num_speculative_tokens",
    "org/model --speculative-config {method:ngram}": "must be a JSON object",
    "org/model --enable-lora --lora-target-modules o_proj": "--lora-target-modules: .*the whole of a LoRA adapter",
    "org/model --lora-modules ./adapter": "--lora-modules takes NAME=PATH",
    "org/model --lora-modules org/model=./adapter": "adapter called 'org/model', as a model is",
    "org/model --offload-group-size 8 --worker-cls my.Worker": "(?s)--offload-group-size 8: .*--worker-cls my.Worker",
    "google/gemma-4-E4B-it --limit-mm-per-prompt.image many": "must give a count",
    "google/gemma-4-12B-it --chat-template examples/tool_chat_template_gemma4.jinja": "comes with vLLM's source",
    "openai/gpt-oss-20b --tool-server demo": "runs no tools",
    "openai/gpt-oss-20b --attention-backend ROCM_AITER_UNIFIED_ATTN": "one of triton",
    "Eco-Tech/Qwen3.8-27B-w8a8 --quantization ascend": "one of int4",
    "openai/whisper-small --task transcription": "other tasks",
    "org/model --no-enable-chunked-prefill": "--no-enable-chunked-prefill: .*--max-num-batched-tokens",
    "org/model --load-format dummy": "--load-format dummy",
    "org/model --ssl-keyfile key.pem --ssl-certfile cert.pem": "reverse proxy",
    "org/model --hf-token hf_secret": "^Cannot use --hf-token: [^_]*HF_TOKEN[^_]*$",
    "org/model --max-model-len 1.5K": "32k",
    "org/model --max-model-len 0": "at least 2",
}


@pytest.mark.parametrize(("line", "options"), SERVED.items(), ids=range(len(SERVED)))
def test_a_line_that_is_served(serve, line, options):
    words = shlex.split(line)
    started = serve(*words)
    assert started.entry.source == next(word for word in words if "/" in word)
    assert vars(started.engine) == vars(EngineOptions()) | options


@pytest.mark.parametrize(("line", "message"), REFUSED.items(), ids=range(len(REFUSED)))
def test_a_line_that_is_refused(serve, line, message):
    with pytest.raises(OptionError, match=message):
        serve(*shlex.split(line))


def test_start_up_names_what_was_accepted_in_one_line(serve, caplog, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V1", "1")
    serve("org/model", "-tp", 1, *TOOLS.split(), "hermes", "--moe-backend", "marlin", "--seed", 1)
    assert caplog.messages == [
        "Accepted, as nybble does this anyway: --tensor-parallel-size 1, --enable-auto-tool-choice. "
        "Accepted with no effect, as only vLLM needs them: --moe-backend. "
        "Accepted, and compared with the chat template: --tool-call-parser hermes. Only vLLM reads VLLM_USE_V1."
    ]


def test_an_e5m2_cache_runs_as_e4m3_and_says_so(serve):
    with pytest.warns(UserWarning, match="fp8_e5m2 runs as fp8"):
        assert serve("org/model", "--kv-cache-dtype", "fp8_e5m2").engine.kv_cache_dtype == "fp8"


@pytest.mark.parametrize(
    "line",
    [
        "org/model --served-model-name a b --api-key x y",
        "--served-model-name a b --api-key x y --model org/model",
        "--served-model-name a b --api-key x y org/model",
        "--api-key x --api-key=y --served-model-name a b org/model --no-ui",
        "--api-key x y --served-model-name a b -- org/model",
    ],
)
def test_lists_take_several_words_and_never_the_model(serve, line):
    started = serve(*line.split())
    assert (started.entry.source, started.entry.name, started.entry.aliases) == ("org/model", "a", ("b",))
    assert started.web.api_key == ["x", "y"] and started.catalog.find("b") is started.entry


def test_the_last_key_is_the_model_unless_the_yaml_file_has_one(serve, tmp_path):
    (file := tmp_path / "a.yaml").write_text("port: 1")
    assert serve("--config", file, "--api-key", "x", "org/model").web.api_key == ["x"]
    file.write_text("model: org/model")
    assert serve("--config", file, "--api-key", "x", "y").web.api_key == ["x", "y"]


def test_keys_and_origins_in_vllms_forms(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    web = serve("--allowed-origins", '["http://a.lan", "http://[::1]:3000"]', "--allowed-methods", '["*"]').web
    assert (web.api_key, web.allowed_origins) == (["theirs"], ["http://a.lan", "http://[::1]:3000"])
    assert serve(API_KEY="a,b").web.api_key == ["a,b"]


def test_variables_and_toml_take_the_new_values(serve):
    file = 'max_model_len = 4096\ndtype = "half"\n[serve.hf_overrides]\nrope_scaling = { factor = 2 }'
    engine = serve(file=file, OVERRIDE_GENERATION_CONFIG='{"top_k": 2}').engine
    assert (engine.max_model_len, engine.dtype) == (4096, "float16")
    assert (engine.hf_overrides, engine.override_generation_config) == ({"rope_scaling": {"factor": 2}}, {"top_k": 2})
    assert serve(MAX_MODEL_LEN="8K").engine.max_model_len == 8192
    assert serve("--max-model-len", "auto").engine.max_model_len is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_yaml_file_gives_way_to_variables_and_flags(serve, tmp_path, caplog, encoding):
    lines = [
        *("model: org/model", "port: 1", "seed: 1", "served-model-name: [a, b]", "max-model-len: 32K", "revision:"),
        *("no-enable-prefix-caching: true", "stream-interval: 20", "tensor-parallel-size: 4", "enable-lora: false"),
        *("speculative-config:", "  method: ngram", "  num_speculative_tokens: 3"),
    ]
    (file := tmp_path / "recipe.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    started = serve("--config", file, "-tp", 1, "--port", 2, SEED="3")
    assert (started.entry.source, started.entry.aliases, started.web.port) == ("org/model", ("b",), 2)
    drafts = {"speculative_model": "ngram", "num_speculative_tokens": 3}
    assert started.engine == EngineOptions(seed=3, max_model_len=32768, enable_prefix_caching=False, **drafts)
    assert "--stream-interval" in caplog.text
    with pytest.raises(OptionError, match=r"In .*recipe\.yaml: Cannot use --tensor-parallel-size 4"):
        serve("--config", file)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\napi-key: [s3cret", r"not valid YAML, at line 2\. Its"),
        ("port = 1", "holds no options"),
        ("prot: 1", "Did you mean port"),
        ("tensor-paralel-size: 1", "Did you mean tensor_parallel_size"),
        ("api-key: 0x1F", "text in quotes"),
    ],
)
def test_a_mistake_in_a_yaml_file_is_named(serve, tmp_path, content, message):
    (file := tmp_path / "a.yml").write_text(content)
    with pytest.raises(OptionError, match=message):
        serve("--config", file)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --max-model-lenn 9", "Did you mean --max-model-len?"),
        ("serve --tensor-paralel-size=1", "Did you mean --tensor-parallel-size?"),
        ("serve --moe-backend --port 1", "--moe-backend needs a value"),
        ("serve --port", "requires an argument"),
        ("serve --port.number 1", "has no keys"),
        ("serve --model.name a", "has no keys"),
        ("serve --enforce-eager=maybe", "takes no value"),
        ("serve -hf org/model:Q4_K_M", "Give the model first"),
        ("serve a.gguf -c 8192", "Use --max-model-len"),
        ("serve a.gguf -ngl 99", "all layers"),
        ("serve a.gguf --n-cpu-moe 20", "--cpu-offload-gb"),
        ("serve a.gguf --jinja", "Leave it out"),
    ],
)
def test_a_wrong_flag_gets_the_right_one(config, line, message):
    result = run(*line.split())
    assert result.exit_code == 2 and message in result.output


def test_other_commands_take_vllms_flags_too(config, tiny):
    result = run("inspect", "--model", tiny, "--max_model_len", "0.1k", "-tp", 1, "--json")
    assert json.loads(result.stdout)["max_model_len"] == 100


def test_the_table_has_each_name_once_and_none_of_ours():
    limited = [entry.partition("=")[0] for entries in table.LIMITS.values() for entry in entries.split()]
    names = [*table.RENAMED, *limited, *f"{table.TUNING_SWITCHES} {table.TUNING_VALUES} {table.TUNING_LISTS}".split()]
    own = {option.name for group in (EngineOptions, ServerOptions) for option in fields(group)}
    assert len(names) == len(set(names)) and not own & set(names)
    assert set(table.RENAMED.values()) <= own and set(table.SHORT_FORMS.values()) <= own | translation.ARGUMENTS
