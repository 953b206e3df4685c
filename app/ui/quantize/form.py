"""The Quantize tab's form, in the words of someone who does not know the formats."""

from typing import Any

import gradio as gr

from nybble.app.ui.markup import tag
from nybble.app.ui.quantize.settings import JobSettings, writes_gguf
from nybble.app.ui.quantize.uploads import MAX_BYTES
from nybble.app.ui.quantize.wording import LABELS, METHODS, PLACES
from nybble.app.ui.wiring import listen, panel, whole_number
from nybble.engine.options import parse_size
from nybble.errors import OptionError
from nybble.quant.pipeline.options import BIT_WIDTHS, DEFAULT_SEQ_LEN, FIXED_BITS, GGUF_METHODS

TARGET, USUAL_SIZE, AUTOMATIC = "target", "4", "Automatic"
GGUF_TYPES = {"8": "Q8_0", "6": "Q6_K", "5": "Q5_K_M", "4": "Q4_K_M", "3": "Q3_K_M", "2": "Q2_K"}
SELF_WRITTEN, BUNDLED, OWN_FILE = "Automatic", "Bundled", "My own file"
ABOUT_TEXT = (
    "Automatic lets the model write its own, and Bundled is quicker. Text like the work that you have for the model "
    "keeps it best at that."
)
ABOUT_FILE = f"Text, JSONL, CSV or Parquet, up to {MAX_BYTES >> 20} MiB. The server keeps a copy until the job is done."
MAX_COUNT = 10**5


class QuantizeForm:
    def __init__(self) -> None:
        self.model = gr.Dropdown([], label="Model to quantize", filterable=False)
        places = [(label, name) for name, label in PLACES.items()]
        place = gr.Radio(places, value="nybble", label=LABELS["for"], info="nybble serves the result in any case.")
        method = gr.Dropdown(**_method_choices(False, "best"), label=LABELS["method"], filterable=False)
        about_size = "4 bits suit most. Below that, small models lose much."
        size = gr.Radio(**_size_choices(False, USUAL_SIZE), label=LABELS["bits"], info=about_size)
        target = _box(LABELS["target-size"], "such as 250MB or 4.5GB", visible=False)
        with gr.Group():
            text = gr.Radio(
                [SELF_WRITTEN, BUNDLED, OWN_FILE], value=SELF_WRITTEN, label=LABELS["calibration"], info=ABOUT_TEXT
            )
            chooser = tag("input", type="file", aria_label="Calibration file", data_max_bytes=MAX_BYTES)
            file = panel(value=tag("div", chooser, tag("div.ny-dim", ABOUT_FILE)), visible=False, elem_id="text-file")
        with gr.Accordion("More options", open=False):
            name = _box("Name of the result", "From the model and the method")
            samples = _box(LABELS["samples"], AUTOMATIC, info="Fewer are quicker.")
            seq_len = _box(LABELS["seq-len"], str(DEFAULT_SEQ_LEN), info="Fewer take less memory.")
            group_size = gr.Radio([AUTOMATIC, "32", "64", "128"], value=AUTOMATIC, label=LABELS["group-size"])
            has_head = gr.Checkbox(label=LABELS["head-bits"], info="To 8 bits. It matters most in a small model.")
            uses_cpu = gr.Checkbox(label=LABELS["device"], info="Slower than a GPU, which then stays free.")
        sent = gr.Textbox(visible=False)  # quantize.js puts what it has uploaded here
        self.inputs = [name, self.model, method, size, target, place, samples, seq_len, group_size, has_head, uses_cpu]
        self.inputs += [text, sent]
        choices: list[Any] = [place, method, size, text]
        adapted = [method, size, target, group_size, has_head, file]
        listen([choice.input for choice in choices], _adapt, choices, adapted, trigger_mode="always_last")


def _box(label: str, placeholder: str, **more: Any) -> gr.Textbox:
    return gr.Textbox(label=label, placeholder=placeholder, max_lines=1, **more)


def _method_choices(is_gguf: bool, method: str) -> dict[str, Any]:
    offered = GGUF_METHODS if is_gguf else list(METHODS)
    method = method if method in offered else offered[0]
    return {"choices": [(METHODS[name][0], name) for name in offered], "value": method, "info": METHODS[method][1]}


def _size_choices(is_gguf: bool, size: str) -> dict[str, Any]:
    labels = {str(bits): f"{bits} bits" for bits in reversed(BIT_WIDTHS)}
    if is_gguf:
        labels = {bits: f"{bits} bits ({name})" for bits, name in GGUF_TYPES.items()}
    labels[TARGET] = "Fit a size"
    return {"choices": [(label, key) for key, label in labels.items()], "value": size if size in labels else USUAL_SIZE}


async def _adapt(place: str, method: str, size: str, text: str) -> list[Any]:
    is_gguf = writes_gguf(place)
    methods, sizes = _method_choices(is_gguf, str(method)), _size_choices(is_gguf, str(size))
    has_choice = methods["value"] not in FIXED_BITS
    shown = has_choice and size == TARGET, has_choice and not is_gguf, not is_gguf, text == OWN_FILE
    return [gr.update(**methods), gr.update(**sizes, visible=has_choice), *(gr.update(visible=one) for one in shown)]


def read_form(*values: Any) -> JobSettings:
    """Of the inputs after the name and before the upload. A field that is hidden does not count."""
    model, method, size, target, place, samples, seq_len, group_size, has_head, uses_cpu, text = values
    is_gguf = writes_gguf(place)
    settings = JobSettings(
        model=str(model or ""),
        method=str(method),
        for_engine=str(place),
        samples=_count(samples, LABELS["samples"]),
        seq_len=_count(seq_len, LABELS["seq-len"]),
        head_bits=8 if has_head and not is_gguf else None,
        uses_cpu=bool(uses_cpu),
        uses_bundled_text=text == BUNDLED,
    )
    if settings.method in FIXED_BITS:
        return settings
    if group_size != AUTOMATIC and not is_gguf:
        settings.group_size = _count(group_size, LABELS["group-size"])
    if size == TARGET:
        settings.target_bytes = parse_size(str(target or ""), f"“{LABELS['target-size']}”")
    elif _size_choices(is_gguf, str(size))["value"] != size:
        raise OptionError("Choose a size.")
    elif is_gguf:
        settings.gguf_type = GGUF_TYPES[size]
    else:
        settings.bits = int(size)
    return settings


def _count(typed: object, label: str) -> int | None:
    if not (text := str(typed or "").strip()):
        return None
    return whole_number(int(text[:20]) if text.isdecimal() else None, f"“{label}”", 1, MAX_COUNT)
