"""GGUF models with an mmproj file. The slow test has llama.cpp's converter write both, as in test_llama_cpp.py."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

from nybble import LLM, CheckpointError, OptionError, RequestError
from nybble.app.hosting.download import download_model
from nybble.app.inspection import inspect_model
from nybble.engine.options import EngineOptions
from nybble.models.checkpoint.mmproj_choice import choose_mmproj
from tests.gguf_files import write_gguf
from tests.models.gguf import converting
from tests.models.gguf.test_llama_cpp import SOURCE
from tests.models.gguf_vocabularies import from_sentencepiece, trained_sentencepiece
from tests.quant.quantizing import tensors_of
from tests.quant.test_hub import hub  # noqa: F401
from tests.stores import add_manifest
from tests.tiny import CHAT_TEMPLATE, EXACT, VOCAB_SIZE, copy_of, edit_json, edit_tensors, write_tiny
from tests.vision.test_families import GREEDY, assert_answers
from tests.vision.tiny import CASES, TEXT, image_processor, oracle_answer, picture, processor, question, with_old_names

CHAT = question("Look: ", picture(0), "What?")
# What an mmproj file does not say, and the tiny models have otherwise than the published ones.
SETTINGS = {"qwen": {"min_pixels": 256}, "gemma4": {"max_soft_tokens": 70}}


def vocabulary_of(folder):
    tokenizer = processor(folder, "llava").tokenizer
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = [" ".join(pair) for pair in json.loads((folder / "tokenizer.json").read_text())["model"]["merges"]]
    stated = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": merges, "bos_token_id": 0, "eos_token_id": 1}
    stated |= {
        "add_bos_token": True,
        "token_type": [3 if token in ("<s>", "</s>", "<image>") else 1 for token in tokens],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in stated.items()} | {
        "tokenizer.chat_template": tokenizer.chat_template
    }


@pytest.fixture(scope="module")
def llava(seeing, tmp_path_factory):
    """As llama.cpp's script for LLaVA 1.5 writes it: without the last layer, and with the MLP's names mixed up."""
    source, root = seeing("llava"), tmp_path_factory.mktemp("llava")
    stored = {name.removeprefix("model."): tensor for name, tensor in tensors_of(source).items()}
    text = write_tiny(root / "text", **TEXT, vocab_size=VOCAB_SIZE + 1)
    own = {name.removeprefix("language_model."): tensor for name, tensor in stored.items() if "language_model" in name}
    edit_tensors(text, lambda tensors: tensors.update(own))
    (folder := root / "files").mkdir()
    converting.convert(text)[0].write(folder / "tiny-F32.gguf", vocabulary_of(source))
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3), {}
    for name, tensor in stored.items():
        if not any(part in name for part in ("language_model", "layers.2.", "post_layernorm")):
            name = name.replace("vision_model.", "").replace("vision_tower.", "vision_tower.vision_model.")
            name = (
                name.replace("linear_1", "linear_0").replace("fc1", "fcx").replace("fc2", "fc1").replace("fcx", "fc2")
            )
            tensors[names.get_name(name, (".weight", ".bias"))] = tensor.numpy()
    sizes = {"image_size": 16, "patch_size": 4, "embedding_length": 32, "projection_dim": 768, "block_count": 2}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-5}
    sizes |= {key: list(getattr(image_processor("llava"), key)) for key in ("image_mean", "image_std")}
    metadata = {f"clip.vision.{key}": value for key, value in sizes.items()} | {"clip.has_vision_encoder": True}
    write_gguf(folder / "mmproj-model-f16.gguf", metadata, tensors, "clip")
    return folder


def assert_sees(seeing, model, **options):
    assert_answers(
        LLM(model, **EXACT, **options).chat(CHAT, GREEDY)[0], oracle_answer(seeing("llava"), "llava", CHAT, 6)
    )


def test_an_mmproj_file_beside_the_model_or_by_name(seeing, llava, tmp_path):
    assert_sees(seeing, llava / "tiny-F32.gguf")
    alone = shutil.copy(llava / "tiny-F32.gguf", tmp_path)
    assert_sees(seeing, alone, mmproj=llava / "mmproj-model-f16.gguf")
    with pytest.raises(OptionError, match="is no mmproj file"):
        LLM(alone, **EXACT, mmproj=alone)
    (tmp_path / "mmproj-F16.gguf").write_bytes((llava / "mmproj-model-f16.gguf").read_bytes()[:4000])
    with pytest.raises(RequestError, match=r"only text.*mmproj-F16\.gguf"):
        LLM(alone, **EXACT).chat(CHAT)


@pytest.mark.long
def test_an_images_blocks_come_from_disk_only_for_the_same_tower_and_processor(llava, tmp_path):
    def ask(chat=CHAT, **options):
        llm = LLM(llava / "tiny-F32.gguf", **EXACT, **options, block_size=4, prefix_cache_dir=tmp_path / "cache")
        [result] = llm.chat(chat, GREEDY)
        return llm.stats()["num_encoded_images"], result.outputs[0].token_ids

    _, answer = ask()
    assert ask() == (0, answer)
    retrained = bytearray((llava / "mmproj-model-f16.gguf").read_bytes())
    retrained[-100] ^= 1
    (tmp_path / "other.gguf").write_bytes(retrained)
    assert ask(mmproj=tmp_path / "other.gguf")[0] == ask(mm_processor_kwargs={"image_std": [1, 2, 3]})[0] == 1
    assert ask(question("Look: ", picture(1), "What?"))[0] == 1


@pytest.mark.long
def test_ollamas_projector_layer(seeing, llava, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    projector = (llava / "mmproj-model-f16.gguf").read_bytes()
    add_manifest(tmp_path, "registry.ollama.ai/library/llava/latest", [llava / "tiny-F32.gguf"], projector=projector)
    assert_sees(seeing, "llava")


@pytest.mark.long
def test_a_repositorys_mmproj_file_is_pulled_and_only_fetched_when_it_is_wanted(seeing, llava, hub):  # noqa: F811
    hub.folder = llava
    LLM("org/tiny-GGUF", **EXACT, language_model_only=True)
    assert not any("mmproj" in name for _, name, _ in hub.seen)
    assert inspect_model("org/tiny-GGUF", EngineOptions(mmproj="mmproj-model-f16.gguf"))["takes_images"]
    assert ("GET", "mmproj-model-f16.gguf", None) not in hub.seen
    download_model("org/tiny-GGUF", False, lambda _: None)
    hub.seen.clear()
    assert_sees(seeing, "org/tiny-GGUF")
    assert not hub.seen


@pytest.mark.parametrize(
    ("others", "chosen"),
    [
        (["mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf", "Eye-4B-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["Ear-Q8_0.gguf", "mmproj-Ear-f16.gguf", "Eye-4B.mmproj-Q8_0.gguf"], "Eye-4B.mmproj-Q8_0.gguf"),
        (["Ear-Q8_0.gguf", "mmproj-Ear-f16.gguf"], None),
        (["Ear-Q8_0.gguf", "mmproj-model-f16.gguf"], CheckpointError),
        (["mmproj-Ear-f16.gguf"], CheckpointError),
    ],
)
def test_only_a_models_own_mmproj_file_is_chosen(others, chosen):
    names = ["Eye-4B-Q4_K_M.gguf", *others]
    if chosen is CheckpointError:
        with pytest.raises(CheckpointError, match="Name one with --mmproj"):
            choose_mmproj(names[0], names)
    else:
        assert choose_mmproj(names[0], names) == chosen


CONVERTED = [name for name in CASES if name not in ("llava", "qwen3.5-moe", "qwen4-exp")]


def with_published_experts(tensors):
    """Qwen3-VL's are experts by inputs by outputs, and the converter knows no other way."""
    tensors.update({name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name})


def conversion_jobs(source, folder, name):
    """The model's and the mmproj file's, of a copy with what the converter expects of the published model."""
    config = json.loads((copy_of(source, folder) / "config.json").read_text())
    if name in ("idefics3", "smolvlm"):
        edit_json(folder / "config.json", text_config=config["text_config"] | {"architectures": ["VLlama3ForCausalLM"]})
    if name == "gemma3":
        edit_json(folder / "preprocessor_config.json", image_seq_length=16)
        edit_tensors(folder, with_old_names)
    if name == "qwen3-vl-moe":
        edit_tensors(folder, with_published_experts)
    if name == "gemma4-unified":
        edit_json(folder / "config.json", audio_config={"audio_embed_dim": 8})
    text_options = ["--no-mtp"] if name.startswith("qwen3.5") else []
    return [[folder, f"{folder}.gguf", *text_options], [folder, f"{folder}.mmproj.gguf", "--mmproj"]]


@pytest.fixture(scope="module")
def converted(seeing, tmp_path_factory):
    if not (SOURCE / "convert_hf_to_gguf.py").exists():
        pytest.skip("LLAMA_CPP_SOURCE does not name a checkout of llama.cpp")
    root = tmp_path_factory.mktemp("converted")
    jobs = [job for name in CONVERTED for job in conversion_jobs(seeing(name), root / name, name)]
    jobs.append([root / "idefics3", root / "Q8_0.gguf", "--mmproj", "--outtype", "q8_0"])
    script = Path(converting.__file__).with_name("run_converter.py")
    command = [sys.executable, script, SOURCE, *(shlex.join(map(str, job)) for job in jobs)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return root


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVERTED)
def test_files_of_llama_cpps_converter(seeing, converted, name):
    settings = next((settings for start, settings in SETTINGS.items() if name.startswith(start)), None)
    [result] = LLM(converted / f"{name}.gguf", **EXACT, mm_processor_kwargs=settings).chat(CHAT, GREEDY)
    # The converter rounds Gemma 3's projection to float16.
    assert_answers(result, oracle_answer(seeing(name), name, CHAT, 6), tolerance=0.01)


@pytest.mark.slow
def test_a_quantized_mmproj_file(seeing, converted):
    assert any(tensor.tensor_type.name == "Q8_0" for tensor in gguf.GGUFReader(converted / "Q8_0.gguf").tensors)
    [result] = LLM(converted / "idefics3.gguf", **EXACT, mmproj=converted / "Q8_0.gguf").chat(CHAT, GREEDY)
    assert_answers(result, oracle_answer(seeing("idefics3"), "idefics3", CHAT, 6), tolerance=0.2)


@pytest.mark.long
def test_llavas_vocabulary_may_lack_a_token_for_images(llava, tmp_path):
    """Its GGUF files have Llama's own."""
    vocabulary = from_sentencepiece(trained_sentencepiece()) | {"tokenizer.chat_template": CHAT_TEMPLATE}
    text = write_tiny(tmp_path / "text", vocab_size=len(vocabulary["tokenizer.ggml.tokens"]))
    converting.convert(text)[0].write(tmp_path / "old.gguf", vocabulary)
    llm = LLM(tmp_path / "old.gguf", **EXACT, mmproj=llava / "mmproj-model-f16.gguf")
    first, other = llm.chat([question(picture(seed), "<unk> or <image>?") for seed in (0, 1)], GREEDY)
    assert llm.get_tokenizer().decode(first.prompt_token_ids).count("<unk>") == 17
    assert first.prompt_token_ids.count(llm.get_tokenizer().unk_token_id) == 16
    assert first.outputs[0].cumulative_logprob != other.outputs[0].cumulative_logprob
