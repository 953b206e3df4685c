"""Keeps a chat within the context, for the page and the terminal. The API never cuts a prompt."""

from collections.abc import Sequence

from nybble.models.tokenizer import Message, Tokenizer

ANSWER_SHARE = 8  # old turns go until this fraction of the context is left for the answer


def fit_conversation(
    tokenizer: Tokenizer, system: str, turns: Sequence[Message], max_model_len: int
) -> tuple[list[int], int]:
    """The prompt, and how many of the oldest messages it leaves out. The last message always stays."""
    head = [{"role": "system", "content": system}] if system.strip() else []
    for start in (index for index, turn in enumerate(turns) if turn["role"] == "user"):
        prompt = tokenizer.encode_chat([*head, *turns[start:]])
        if len(prompt) < max_model_len - max_model_len // ANSWER_SHARE:
            break
    return prompt, start


def dropped_note(num_dropped: int) -> str:
    return f"The chat has outgrown the context, so the model no longer sees its first {num_dropped} messages."
