"""The system prompt, the length and the sampling. The browser keeps them."""

import json
from typing import Any

import gradio as gr

from nybble.app.conversation import chat_params
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.ui.wiring import listen, whole_number
from nybble.engine.sampling_params import SamplingParams

SAMPLING = ("temperature", "top_p", "top_k", "repetition_penalty")
USUAL_TOKENS, MAX_TOKENS = 4096, 10**7
# The folded panel names what is not as usual.
LABEL = f"""(system, longest, isOwn, temperature) => {{
  const changed = [
    system?.trim() && "system prompt", longest !== {USUAL_TOKENS} && `${{longest ?? "no"}} tokens`,
    isOwn && `temperature ${{temperature}}`,
  ].filter(Boolean);
  return {{ __type__: "update", label: changed.length ? `Settings: ${{changed.join(", ")}}` : "Settings" }};
}}"""
# The model's values come from the server, and may arrive after a person has set one.
FILL = """(usual, ...values) =>
  JSON.parse(usual).map((value, i) => (values[i] === %s[i] ? value : { __type__: "update" }))"""


class ChatSettings:
    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        with gr.Accordion("Settings", open=False, elem_id="settings") as self._panel:
            self.system = gr.Textbox(label="System prompt", lines=2, placeholder="The model's own", elem_id="system")
            longest = gr.Number(USUAL_TOKENS, label="Longest answer", info="In tokens", minimum=1, step=1)
            is_own = gr.Checkbox(False, label="Set the sampling myself")
            with gr.Group(elem_id="sampling"):
                sliders = [
                    gr.Slider(0, 2, 0.7, step=0.05, label="Temperature", info="0 is the likeliest token", buttons=[]),
                    gr.Slider(0, 1, 0.9, step=0.01, label="Top-p", buttons=[]),
                    gr.Slider(0, 200, 0, step=1, label="Top-k", info="0 is no limit", buttons=[]),
                    gr.Slider(1, 2, 1, step=0.01, label="Repetition penalty", buttons=[]),
                ]
        self._kept: list[Any] = [longest, is_own, *sliders]
        self.inputs = [self.system, *self._kept]
        usual = gr.Textbox(visible=False)
        fill = FILL % json.dumps([slider.value for slider in sliders])
        asked = listen([is_own.select], self.usual_sampling, None, [usual])
        asked.then(None, [usual, *sliders], sliders, js=fill).then(None, js="() => nybble.keepSettings()")
        self.label_on([field.change for field in self.inputs])

    def restore_on(self, trigger: Any) -> Any:
        usual = json.dumps([field.value for field in self._kept])
        return trigger(None, None, self._kept, js=f"() => nybble.keptSettings({usual})")

    def label_on(self, triggers: list[Any]) -> None:
        gr.on(triggers, None, self.inputs, self._panel, js=LABEL)

    async def usual_sampling(self) -> str:
        """One's own starts from what the model would use."""
        model = self._manager.current.model
        usual = chat_params(model.info) if model else SamplingParams()
        return json.dumps([max(getattr(usual, name), 0) for name in SAMPLING])


def read_settings(system: object, longest: object, is_own: object, *sampling: object) -> tuple[str, dict[str, Any]]:
    """The system prompt, and fields of SamplingParams."""
    chosen: dict[str, Any] = dict(zip(SAMPLING, sampling, strict=True)) if is_own else {}
    chosen["max_tokens"] = whole_number(longest, "Longest answer", 1, MAX_TOKENS)
    SamplingParams(**chosen)  # refused now, the message is still in its box
    return str(system or ""), chosen
