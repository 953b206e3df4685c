"""SmolVLM-256M-Instruct in float32, against transformers. Images are one tile each, since its tower is costly."""

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from nybble import LLM, CheckpointError, SamplingParams
from tests.tiny import EXACT
from tests.vision.tiny import question

pytestmark = pytest.mark.slow

MODEL, ONE_TILE = "HuggingFaceTB/SmolVLM-256M-Instruct", {"size": {"longest_edge": 512}}


def circle(colour):
    image = Image.new("RGB", (160, 120), "white")
    ImageDraw.Draw(image).ellipse((30, 10, 130, 110), fill=colour)
    return image


def test_it_gives_transformers_tokens_and_tells_two_pictures_apart():
    try:
        llm = LLM(MODEL, **EXACT | {"backend": "cpu"}, max_model_len=512, mm_processor_kwargs=ONE_TILE)
    except CheckpointError as error:
        if "cannot be reached" not in str(error) and "was not found" not in str(error):
            raise
        pytest.skip(str(error))
    chats = [question(circle(colour), "What color is the circle?") for colour in ("red", "blue")]
    results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=16))
    processor = transformers.AutoProcessor.from_pretrained(MODEL, backend="pil", **ONE_TILE)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    for result, chat, colour in zip(results, chats, ("red", "blue"), strict=True):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        expected = model.generate(**processor.apply_chat_template(chat, **options), do_sample=False, max_new_tokens=16)
        assert result.prompt_token_ids + result.outputs[0].token_ids == expected[0].tolist()
        assert colour in result.outputs[0].text.lower()
