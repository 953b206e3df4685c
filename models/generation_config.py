"""What a model's makers say about generating: where it ends a text, and how to sample from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from nybble.errors import CheckpointError
from nybble.models.tokenizer import Tokenizer
from nybble.quant.checkpoint.source import Source

SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# After one of these, it is the user's or a tool's turn. Not `<|end|>`: gpt-oss writes it before its answer.
TURN_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>"),  # Qwen, Llama 3
    *("<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
)


@dataclass(frozen=True)
class GenerationConfig:
    end_token_ids: frozenset[int]
    sampling: dict[str, Any]  # fields of SamplingParams


def turn_end_ids(tokenizer: Tokenizer | None) -> list[int]:
    """The ends of a turn that the chat template uses. Converted checkpoints often list only the end of a text."""
    if tokenizer is None:
        return []
    added, template = tokenizer.inner.get_added_vocab(), tokenizer.chat_template_text
    return [added[each] for each in TURN_ENDS if each in added and each in template]


def read_generation_config(
    source: Source, config: dict[str, Any], tokenizer_end_id: int | None, template_end_ids: Iterable[int] = ()
) -> GenerationConfig:
    stored = source.read_json("generation_config.json") or {}
    # These places often disagree, and a model that is not stopped talks on as the user.
    end_ids: list[Any] = [*template_end_ids]
    for listed in (stored.get("eos_token_id"), config.get("eos_token_id"), tokenizer_end_id):
        end_ids += listed if isinstance(listed, list) else [listed]
    if not all(each is None or isinstance(each, int) for each in end_ids):
        raise CheckpointError(f"eos_token_id of {source.name} must be token ids, and has {end_ids}. Correct it.")
    sampling = {key: stored[key] for key in SAMPLING_KEYS if stored.get(key) is not None}
    if (do_sample := stored.get("do_sample")) not in (None, True, False):
        raise CheckpointError(
            f"In generation_config.json of {source.name}, do_sample must be true or false, not {do_sample!r}."
        )
    if do_sample is not None and not do_sample:
        sampling["temperature"] = 0.0
    known = frozenset(each for each in end_ids if each is not None and 0 <= each < config["vocab_size"])
    return GenerationConfig(known, sampling)
