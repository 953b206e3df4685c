"""A tiny model that writes letters for ever, and recites a script when it is asked to."""

import transformers

from tests.tiny import EOS, VOCAB_SIZE, copy_of, edit_json, edit_tensors, write_tiny

CONTEXT, CUE = 60000, "Recite"
REASONING = "They want <b>tags</b>."
RECITED = (
    "A List<String> for <your name>: <script>window.ran = 1</script> <img src=/planted.png onerror='window.ran = 1'> "
    "![a picture](/planted.png) &lt; costs $5 or $6, and $x^2 < y$.\n\n```html\n<p>kept &amp; shown</p>\n```"
    "\n\n$$ is its id:\n```sh\necho $$ <img src=/planted.png>\n```\n\\[\na\n- b\n\\]\n"
    "```mermaid\n<img src=/planted.png>\n```"
)
SCRIPT = ["[[go]]", "<think>", REASONING, "</think>", RECITED]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    f"assistant:{{% if messages[-1].content.startswith('{CUE}') %}}{SCRIPT[0]}{{% endif %}}"
)
THINKING_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{% set last = messages[-1].content %}"
    f"assistant:{{% if last.startswith(('Think', '{CUE}')) %}}<think>{{% endif %}}"
    "{% if last.startswith('Think') and enable_thinking is false %}</think>{% endif %}"
)


def write_talker(folder):
    write_tiny(folder, vocab_size=VOCAB_SIZE + len(SCRIPT), max_position_embeddings=CONTEXT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(SCRIPT)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    edit_tensors(folder, _teach_script)
    edit_json(folder / "generation_config.json", do_sample=False)
    return folder


def write_thinker(talker, folder):
    """With a context of 512. Its template says that it reasons, and can turn that off unless it is to recite."""
    edit_json(copy_of(talker, folder) / "config.json", max_position_embeddings=512)
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)


def _teach_script(tensors):
    """Each piece of the script has a dimension to itself, which calls for the next piece."""
    embedding, head, count = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"], len(SCRIPT)
    for name in [key for key in tensors if "o_proj" in key or "down_proj" in key]:
        tensors[name][:count] = 0
    embedding[:, :count] = embedding[VOCAB_SIZE:] = head[:258] = head[VOCAB_SIZE:] = 0
    for index, following in enumerate([*range(VOCAB_SIZE + 1, VOCAB_SIZE + count), EOS]):
        embedding[VOCAB_SIZE + index, index] = head[following, index] = 100
