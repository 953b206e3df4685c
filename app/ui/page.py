"""The chat page, from Gradio's own components."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import gradio as gr
from anyio import to_thread
from fastapi import FastAPI

from nybble.app.conversation import chat_params, dropped_note, fit_conversation
from nybble.app.hosting.appliance import Appliance
from nybble.errors import NybbleError

REDRAW_S = 0.05  # each redraw sends the whole chat through Gradio
# The theme's usual fonts would be fetched from another host.
THEME = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])


def mount_page(app: FastAPI, appliance: Appliance, may_manage: bool) -> None:
    page = _build(appliance)
    gr.mount_gradio_app(app, page, "/", theme=THEME, footer_links=[], ssr_mode=False, enable_monitoring=False)


def plain_turns(history: list[dict[str, Any]], message: str) -> list[dict[str, str]]:
    """Gradio hands over lists of parts, and a message that was stopped early has no answer."""
    turns: list[dict[str, str]] = []
    for turn in [*history, {"role": "user", "content": message}]:
        content = turn["content"] or ""
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        if turns and turns[-1]["role"] == turn["role"]:  # many templates insist that the roles alternate
            turns[-1]["content"] += f"\n\n{text}"
        else:
            turns.append({"role": turn["role"], "content": text})
    return turns


def _build(appliance: Appliance) -> gr.Blocks:
    async def describe() -> list[Any]:
        model = await appliance.described()
        context, defaults, stats = model.context, chat_params(model.info), appliance.stats()
        heading = (
            f"## nybble\n`{model.name}` · {model.info.weights} weights, {stats['weight_bytes'] / 1e6:,.0f} MB · "
            f"{stats['backend']} back end · {stats['kv_cache_dtype']} cache · {context:,} tokens of context"
        )
        longest = gr.update(maximum=context, value=min(2048, context))
        return [
            heading,
            defaults.temperature,
            defaults.top_p,
            max(defaults.top_k, 0),
            defaults.repetition_penalty,
            longest,
        ]

    async def answer(message: str, history: list[dict[str, Any]], system: str, *values: Any) -> AsyncIterator[str]:
        if not message.strip():
            raise gr.Error("Type a message first.", print_exception=False)
        settings = dict(zip(controls, values, strict=True))
        settings |= {name: int(settings[name]) for name in ("top_k", "max_tokens")}
        try:
            async with appliance.use() as model:
                turns = plain_turns(history, message)
                prompt, dropped = await to_thread.run_sync(
                    fit_conversation, model.tokenizer, system, turns, model.context
                )
                job = model.prepare(prompt, settings)
                if dropped:
                    gr.Info(dropped_note(dropped))
                text, drawn_s = "", 0.0
                async with aclosing(appliance.generate([job])) as news:
                    async for updates in news:
                        text += "".join(update.text for _, update in updates)
                        if updates[-1][1].is_last or time.monotonic() - drawn_s > REDRAW_S:
                            yield text
                            drawn_s = time.monotonic()
        except NybbleError as error:
            raise gr.Error(str(error), print_exception=False) from None

    with gr.Blocks(title="nybble", analytics_enabled=False, fill_height=True) as page:
        with gr.Sidebar(position="right"):
            system_prompt = gr.Textbox(label="System prompt", lines=3, placeholder="The model's own, if it has one")
            controls = {
                "temperature": gr.Slider(0, 2, 0.7, label="Temperature"),
                "top_p": gr.Slider(0, 1, 0.9, step=0.01, label="Top-p"),
                "top_k": gr.Slider(0, 200, 0, step=1, label="Top-k", info="0 is no limit"),
                "repetition_penalty": gr.Slider(1, 2, 1, label="Repetition penalty"),
                "max_tokens": gr.Slider(1, 2**20, 2048, step=1, label="Longest answer"),
            }
        page.load(describe, outputs=[gr.Markdown("## nybble"), *controls.values()], api_visibility="private")
        gr.ChatInterface(
            answer,
            chatbot=gr.Chatbot(show_label=False, scale=1, allow_tags=True, buttons=["copy"], feedback_options=None),
            textbox=gr.Textbox(
                label="Message", show_label=False, placeholder="Type a message", submit_btn=True, stop_btn=True
            ),
            additional_inputs=[system_prompt, *controls.values()],
            concurrency_limit=None,  # the engine batches, so nobody waits for somebody else's answer
            api_visibility="private",
            analytics_enabled=False,
        )
    return page
