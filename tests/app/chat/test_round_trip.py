"""What a template renders is read back equal, in any pieces, and is allowed by the grammar.

The model's turn is rendered by transformers from the bare template, and jsonschema checks the made-up arguments.
"""

import json
import random

import jsonschema
import pytest

from tests.app.chat.conversations import awkward_text, random_call
from tests.app.chat.templates import INLINE_TAGS, PRINTS_PYTHON, SAMPLES, recited, reply_to, served
from tests.app.chat.test_output_parser import joined, summary

TEMPLATES = {"python-values": PRINTS_PYTHON, "inline-tags": INLINE_TAGS}
FORMATS = [*TEMPLATES, *(name for name in SAMPLES if name != "no-tools"), "harmony", "gemma"]
TURN_ENDS = ("</s>", "<|call|>", "<|tool_response>", "<turn|>")
NUM_SEEDS = 40


@pytest.fixture(params=FORMATS)
def chosen(request, engine, channel_engine, models):
    if request.param in TEMPLATES:
        return engine, served(engine, TEMPLATES[request.param])
    if request.param in models:
        return engine, models[request.param]
    return channel_engine, request.getfixturevalue(request.param)


def is_ambiguous(model, arguments):
    """Tagged and bare syntaxes have no escapes, so no reader could find the end of a value that spells its end."""
    texts = [f"\n{value}\n" for value in arguments.values() if isinstance(value, str)]
    return "tagged" in str(model.chat_format) and any("\n</parameter>\n" in text[1:] for text in texts)


def written_turn(model, question, tools, calls):
    """What the model would write, up to the token that ends its turn."""

    def rendered(messages, **options):
        template = model.tokenizer.chat_template_text
        return model.tokenizer.inner.apply_chat_template(
            messages, tools=tools, chat_template=template, tokenize=False, **options
        )

    listed = [{"id": "abcDEF123", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    whole = rendered([*question, {"role": "assistant", "content": "", "tool_calls": listed}])
    prompt = rendered(question, add_generation_prompt=True)
    assert whole.startswith(prompt)
    return next(whole[len(prompt) :].removesuffix(end) for end in TURN_ENDS if whole.endswith(end))


def in_pieces(rng, text):
    cuts = sorted(rng.sample(range(len(text) + 1), rng.randrange(len(text) + 1)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def is_allowed(engine, guide, text):
    """In some tokenization: a control token is written as one wherever the grammar takes that."""
    tokenizer = engine.tokenizer
    for token_id in tokenizer.encode(text, False):
        trial = guide.copy()
        trial.advance(token_id)
        if not trial.error:
            guide = trial
            continue
        spelled = tokenizer.decode([token_id], False) if token_id in tokenizer.special_tokens else ""
        for piece_id in [piece_id for character in spelled for piece_id in tokenizer.encode(character, False)]:
            guide.advance(piece_id)
        if guide.error or token_id not in tokenizer.special_tokens:
            return False
    return bool(guide.allowed_after([])[0] >> tokenizer.inner.eos_token_id & 1)


@pytest.mark.long
def test_calls_come_back_equal_and_the_grammar_allows_them(chosen):
    engine, model = chosen
    num_checked = 0
    for seed in range(NUM_SEEDS):
        rng = random.Random(seed)
        offered = [random_call(rng, name) for name in ("find", "run.v2")]
        tools, calls = [tool for tool, _ in offered], [(tool["function"]["name"], value) for tool, value in offered]
        for tool, arguments in offered:
            jsonschema.validate(arguments, tool["function"]["parameters"])
        calls = calls[: rng.choice([1, 2]) if getattr(model.chat_format.calls, "between", None) else 1]
        if any(is_ambiguous(model, arguments) for _, arguments in calls):
            continue
        question = [{"role": "user", "content": "Q" + awkward_text(rng)}]
        text = written_turn(model, question, tools, calls)
        forced = {"messages": question, "tools": tools, "tool_choice": "required"}
        lax = [tool | {"function": tool["function"] | {"strict": False}} for tool in tools]
        for body in (forced, {"messages": question, "tools": lax}):
            _, content, read, reason = whole = summary(recited(model, body, [text])["choices"][0])
            assert ([(name, json.loads(value)) for name, value in read], content, reason) == (calls, "", "tool_calls")
            assert joined(recited(model, body | {"stream": True}, in_pieces(rng, text))) == whole, seed
        assert is_allowed(engine, engine.grammars.compile(reply_to(model, forced).requests[0].grammar), text), (
            seed,
            text,
        )
        num_checked += 1
    assert num_checked > 0.9 * NUM_SEEDS


def random_conversation(rng, text):
    """With `text()` in every place that a client fills."""
    messages = [{"role": "system", "content": text()}] if rng.random() < 0.5 else []
    for _ in range(rng.randrange(1, 3)):
        messages.append({"role": "user", "content": rng.choice([text(), [{"type": "text", "text": text()}] * 2])})
        for _ in range(rng.randrange(3)):
            ids = [f"id{index}" for index in range(rng.randrange(1, 3))]
            calls = [{"id": item, "function": {"name": "f", "arguments": json.dumps({text(): text()})}} for item in ids]
            messages.append({"role": "assistant", "content": rng.choice([None, text()]), "tool_calls": calls})
            messages += [{"role": "tool", "tool_call_id": item, "content": text()} for item in ids]
        messages.append({"role": "assistant", "content": text()})
    parameters = {"type": "object", "properties": {text(): {"type": "string", "description": text()}}}
    tools = [{"type": "function", "function": {"name": "f", "description": text(), "parameters": parameters}}]
    return {"messages": [*messages, {"role": "user", "content": text()}], "tools": tools}


def test_only_the_template_makes_control_tokens_and_no_word_is_dropped(chosen):
    _, model = chosen
    for seed in range(NUM_SEEDS):
        prompts = []
        for is_awkward in (False, True):
            rng, numbers = random.Random(-seed), iter(range(1000))

            def text(rng=rng, numbers=numbers, is_awkward=is_awkward):
                return f"W{next(numbers)}W" + (awkward_text(rng) if is_awkward else "")

            body = random_conversation(random.Random(seed), text)
            prompts.append(reply_to(model, body).requests[0].prompt)
            shown = model.tokenizer.decode(prompts[-1], False)
            assert all(f"W{number}W" in shown for number in range(200) if f"W{number}W" in str(body)), seed
        plain, awkward = ([item for item in prompt if item in model.tokenizer.special_tokens] for prompt in prompts)
        assert awkward == plain, seed
