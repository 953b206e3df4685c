"""The chat page, from Gradio's own components."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import gradio as gr
from anyio import to_thread
from fastapi import FastAPI

from nybble.app.client import EngineClient
from nybble.app.conversation import chat_params, dropped_note, fit_conversation
from nybble.errors import NybbleError

REDRAW_S = 0.05  # each redraw sends the whole chat through Gradio
# The theme's usual fonts would be fetched from another host.
THEME = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])


def mount_page(app: FastAPI, client: EngineClient, model_name: str) -> None:
    page = _build(client, model_name)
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


def _build(client: EngineClient, model_name: str) -> gr.Blocks:
    context, defaults, stats = client.info.limits.max_model_len, chat_params(client.info), client.stats

    async def answer(message: str, history: list[dict[str, Any]], system: str, *values: Any) -> AsyncIterator[str]:
        if not message.strip():
            raise gr.Error("Type a message first.", print_exception=False)
        settings = dict(zip(controls, values, strict=True))
        settings |= {name: int(settings[name]) for name in ("top_k", "max_tokens")}
        try:
            turns = plain_turns(history, message)
            prompt, num_dropped = await to_thread.run_sync(fit_conversation, client.tokenizer, system, turns, context)
            job = client.prepare(prompt, settings)
            if num_dropped:
                gr.Info(dropped_note(num_dropped))
            text, drawn_s = "", 0.0
            async with aclosing(client.generate([job])) as updates:
                async for _, update in updates:
                    text += update.text
                    if update.is_last or time.monotonic() - drawn_s > REDRAW_S:
                        yield text
                        drawn_s = time.monotonic()
        except NybbleError as error:
            raise gr.Error(str(error), print_exception=False) from None

    with gr.Blocks(title="nybble", analytics_enabled=False, fill_height=True) as page:
        with gr.Sidebar(position="right"):
            system_prompt = gr.Textbox(label="System prompt", lines=3, placeholder="The model's own, if it has one")
            penalty, top_k = defaults.repetition_penalty, max(defaults.top_k, 0)
            controls = {
                "temperature": gr.Slider(0, max(2, defaults.temperature), defaults.temperature, label="Temperature"),
                "top_p": gr.Slider(0, 1, defaults.top_p, step=0.01, label="Top-p"),
                "top_k": gr.Slider(0, max(200, top_k), top_k, step=1, label="Top-k", info="0 is no limit"),
                "repetition_penalty": gr.Slider(min(1, penalty), max(2, penalty), penalty, label="Repetition penalty"),
                "max_tokens": gr.Slider(1, context, min(2048, context), step=1, label="Longest answer"),
            }
        gr.Markdown(
            f"## nybble\n`{model_name}` · {client.info.weights} weights, {stats['weight_bytes'] / 1e6:,.0f} MB · "
            f"{stats['backend']} back end · {stats['kv_cache_dtype']} cache · {context:,} tokens of context"
        )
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
