"""Towers in checkpoints as they are published, quantized or stripped, and in the memory plan."""

import json

import pytest
import torch
from PIL import Image
from torch.profiler import profile

from nybble import LLM, OptionError, RequestError
from nybble.app.hosting.download import download_model
from nybble.app.hosting.library import STORED
from nybble.app.inspection import inspect_model
from nybble.app.ui.models import sizes_worker
from nybble.app.ui.models.sizes import SizeQuery
from nybble.engine.machine import Memory
from nybble.engine.options import EngineOptions
from tests.quant.formats.packing import gptq, write_quantized
from tests.quant.quantizing import run, tensors_of
from tests.quant.test_hub import hub  # noqa: F401
from tests.tiny import CHAT_TEMPLATE, EXACT, copy_of, edit_json, edit_tensors, relative_error, tokens_of
from tests.vision.test_families import GREEDY, assert_answers
from tests.vision.tiny import oracle, oracle_answer, oracle_inputs, picture, processor, question, with_old_names

CHAT = question(picture(0), "What?")


def without_tower(folder):
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if "vision_model" in name])


@pytest.mark.parametrize(
    ("damage", "options", "reason"),
    [
        (without_tower, {}, "lack the vision tower's vision_model"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), {}, "no preprocessor_config.json"),
        (
            lambda folder: edit_json(folder / "preprocessor_config.json", max_image_size={"longest_edge": 12}),
            {},
            "sizes",
        ),
        (lambda folder: None, {"language_model_only": True}, "--language-model-only"),
        (lambda folder: None, {"limit_mm_per_prompt": "image=0,video=0"}, "--limit-mm-per-prompt"),
    ],
)
def test_a_model_that_cannot_see_serves_text_and_says_why(seeing, tmp_path, damage, options, reason):
    damage(folder := copy_of(seeing("idefics3"), tmp_path))
    llm, prompt = LLM(folder, **EXACT, **options), [7, 8, 9]
    with torch.no_grad():
        assert relative_error(llm.logits(prompt), oracle(seeing("idefics3"))(torch.tensor([prompt])).logits[0]) < 1e-4
    with pytest.raises(RequestError, match=f"only text, not an image.*{reason}"):
        llm.chat(CHAT)


def test_the_tower_is_in_the_plan_and_goes_if_it_does_not_fit(seeing, monkeypatch):
    folder = seeing("idefics3")
    whole, alone = (LLM(folder, **EXACT, language_model_only=flag)._engine.memory for flag in (False, True))
    tower = [tensor for name, tensor in tensors_of(folder).items() if "vision" in name or "connector" in name]
    assert whole.weight_bytes - alone.weight_bytes == sum(tensor.nbytes for tensor in tower)
    facts = inspect_model(str(folder), EngineOptions(**EXACT))
    assert facts["takes_images"] and facts["memory_needed_bytes"] == whole.weight_bytes + whole.step_bytes
    free = whole.weight_bytes + whole.step_bytes
    monkeypatch.setattr("nybble.engine.loading.device_memory", lambda _: Memory(free, free))
    llm = LLM(folder, **EXACT)
    assert llm.stats()["max_model_len"] == 512 and llm.stats()["weight_bytes"] == alone.weight_bytes
    with pytest.raises(RequestError, match="does not fit beside 512 tokens"):
        llm.chat(CHAT)


@pytest.mark.long
def test_images_are_scaled_down_on_a_cpu_and_where_the_largest_would_not_fit(seeing, tmp_path, monkeypatch, caplog):
    folder = copy_of(seeing("qwen2.5-vl"), tmp_path)
    edit_json(folder / "preprocessor_config.json", max_pixels=64 * 8192)
    options = {**EXACT, "hf_overrides": {"text_config": {"max_position_embeddings": 8192}}}

    def num_tokens(llm):
        return sum(llm._image_prompts.processor.process(picture(0, 640, 640), "").layout.run_lengths)

    assert num_tokens(LLM(folder, **options, mm_processor_kwargs={"max_pixels": 64 * 8192})) == 6400
    llm = LLM(folder, **options)
    assert num_tokens(llm) == 4096
    whole = llm._engine.memory
    free = whole.weight_bytes + whole.step_bytes
    monkeypatch.setattr("nybble.engine.loading.device_memory", lambda _: Memory(free, free))
    assert num_tokens(LLM(folder, **options)) == 1024 and "scaled down to 1024 tokens" in caplog.text


@pytest.mark.long
@pytest.mark.parametrize("name", ["idefics3", "qwen2.5-vl", "qwen3-vl", "gemma3", "gemma4", "mistral3", "llava"])
def test_encoding_the_largest_image_takes_no_more_than_is_planned(seeing, name):
    llm = LLM(seeing(name), **EXACT)
    tower, own = llm._engine._runner.image_encoder._tower, llm._image_prompts.processor
    image, largest = own.process(picture(0, 128, 128), ""), tower.family.largest_image(own.inner)
    assert 0.9 * largest.num_tokens <= sum(image.layout.run_lengths) <= largest.num_tokens
    with profile(profile_memory=True) as profiled:
        tower.encode(image)
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = (
        torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0).max()
    )
    assert tower.activation_bytes(largest) / 5 < peak <= tower.activation_bytes(largest)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("qwen2.5-vl", {"size": {"shortest_edge": 64, "longest_edge": 512}}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}),
    ],
)
def test_mm_processor_kwargs(seeing, name, settings):
    expected = oracle_answer(seeing(name), name, CHAT, GREEDY.max_tokens, **settings)
    assert expected[0] != oracle_inputs(seeing(name), name, CHAT)["input_ids"][0].tolist()
    assert_answers(LLM(seeing(name), **EXACT, mm_processor_kwargs=settings).chat(CHAT, GREEDY)[0], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mm_processor_kwargs": {"max_pixels": 9}}, "'max_pixels', which is no setting of Idefics3"),
        ({"mm_processor_kwargs": {"size": "large"}}, "cannot use --mm-processor-kwargs"),
        ({"mm_processor_kwargs": {"do_resize": False}}, "do_resize must be true"),
        ({"limit_mm_per_prompt": {"images": 1}}, "must give a count"),
        ({"limit_mm_per_prompt": {"image": -1}}, "must give a count"),
        ({"mmproj": "x.gguf"}, "--mmproj is for GGUF files"),
    ],
)
def test_wrong_options_are_refused(seeing, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(seeing("idefics3"), **EXACT, **options)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "settings", "image"),
    [
        ("idefics3", {"do_normalize": False, "do_pad": False}, Image.new("RGB", (40, 24))),
        ("gemma4", None, picture(0, 400, 8)),
        ("gemma4-unified", None, picture(0, 400, 8)),
    ],
)
def test_an_image_that_the_tower_cannot_read_never_reaches_the_engine(seeing, name, settings, image):
    llm = LLM(seeing(name), **EXACT, mm_processor_kwargs=settings)
    with pytest.raises(RequestError, match="its vision tower cannot read"):
        llm.chat(question(image), GREEDY)
    assert len(llm.chat(CHAT, GREEDY)[0].outputs[0].token_ids) == GREEDY.max_tokens


@pytest.mark.long
def test_the_web_ui_counts_the_tower(seeing):
    folder, estimates = seeing("idefics3"), []
    sizes_worker.run([SizeQuery(str(folder), EngineOptions(**EXACT))], 0, estimates.append)
    assert estimates[0].fits[STORED].weight_bytes == LLM(folder, **EXACT).stats()["weight_bytes"]


@pytest.mark.long
def test_the_processors_template_goes_before_one_that_came_with_the_language_model(seeing, tmp_path):
    folder = copy_of(seeing("idefics3"), tmp_path)
    edit_json(folder / "chat_template.json", chat_template=processor(seeing("idefics3"), "idefics3").chat_template)
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=CHAT_TEMPLATE)
    assert_answers(LLM(folder, **EXACT).chat(CHAT, GREEDY)[0], oracle_answer(seeing("idefics3"), "idefics3", CHAT, 6))
    edit_json(folder / "tokenizer_config.json", chat_template=(with_tools := "{{ tools or '' }}" + CHAT_TEMPLATE))
    assert LLM(folder, **EXACT).get_tokenizer().chat_template == with_tools


def test_the_forms_of_limit_mm_per_prompt():
    forms = ['{"image": 4}', "image=4,video=0", {"image": {"count": 4, "width": 512}, "video": 1}]
    assert {EngineOptions(limit_mm_per_prompt=form).max_images for form in forms} == {4}


@pytest.mark.long
def test_a_tower_that_is_quantized(seeing, tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    quantized, twin = write_quantized(
        seeing("idefics3"), tmp_path, settings, lambda _, *shape: gptq(*shape, shuffled=True)
    )
    assert any("vision_model" in name and name.endswith("qweight") for name in tensors_of(quantized))
    assert_answers(LLM(quantized, **EXACT).chat(CHAT, GREEDY)[0], oracle_answer(twin, "idefics3", CHAT, 6))


@pytest.mark.long
@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl"])
def test_a_model_still_sees_once_it_is_quantized(seeing, tmp_path, name):
    run(seeing(name), tmp_path / "out", method="rtn", bits=8, group_size=32)
    inputs = oracle_inputs(seeing(name), name, CHAT)
    with torch.no_grad():
        expected = oracle(seeing(name))(**inputs).logits[0]
    for llm in (LLM(tmp_path / "out", **EXACT), LLM(seeing(name), **EXACT, quantization="int8")):
        text = llm.get_tokenizer().apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
        same, other = (llm.logits({"prompt": text, "multi_modal_data": {"image": picture(seed)}}) for seed in (0, 1))
        assert relative_error(same, expected) < 0.1 < relative_error(other, expected)


@pytest.mark.long
def test_a_pulled_model_sees_with_no_network(seeing, hub):  # noqa: F811
    hub.folder = seeing("idefics3")
    download_model("org/tiny", False, lambda _: None)
    hub.seen.clear()
    results = LLM("org/tiny", **EXACT).chat(CHAT, GREEDY)
    assert not hub.seen and tokens_of(results) == [oracle_answer(hub.folder, "idefics3", CHAT, 6)[1]]


@pytest.mark.long
def test_qwen2_5_vl_with_the_config_and_the_processor_file_that_it_was_published_with(seeing, tmp_path):
    """Before transformers 5, its language model's settings stood at the top level, with a rope type of their own."""
    folder = copy_of(seeing("qwen2.5-vl"), tmp_path)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    kept = {key: value for key, value in text.items() if key not in ("model_type", "rope_parameters", "layer_types")}
    rope = {"rope_theta": 50.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    edit_json(folder / "config.json", drop=["text_config"], **kept, **rope)
    older = {"image_processor_type": "Qwen2_5_VLImageProcessor", "min_pixels": 256, "max_pixels": 4096}
    edit_json(folder / "preprocessor_config.json", drop=["size"], **older)
    expected = oracle_answer(seeing("qwen2.5-vl"), "qwen2.5-vl", CHAT, GREEDY.max_tokens)
    assert_answers(LLM(folder, **EXACT).chat(CHAT, GREEDY)[0], expected)


@pytest.mark.long
def test_gemma_3_with_its_published_names_and_its_processor_within_processor_config(seeing, tmp_path):
    folder = copy_of(seeing("gemma3"), tmp_path)
    edit_tensors(folder, with_old_names)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    unset = dict.fromkeys(("do_convert_rgb", "do_pan_and_scan", "pan_and_scan_max_num_crops"))
    edit_json(folder / "processor_config.json", image_processor=settings | unset)
    assert_answers(LLM(folder, **EXACT).chat(CHAT, GREEDY)[0], oracle_answer(seeing("gemma3"), "gemma3", CHAT, 6))
