"""Writes one answer into its chat."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from nybble.app.chat.output_parser import OutputParser
from nybble.app.hosting.library import short_name
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.ui.chat.picker import Picker
from nybble.app.ui.chat.prompt import AnswerOptions, prepare_answer
from nybble.app.ui.chat.records import AnswerStats, ChatTurn, SavedChat
from nybble.engine.outputs import Update


async def write_answer(
    manager: ModelManager, picker: Picker, chat: SavedChat, options: AnswerOptions, cache_salt: str
) -> None:
    """Fills the last exchange in as tokens come. The salt keeps cache hits from telling what others have sent."""
    exchange = chat.exchanges[-1]
    manager.admit()
    await picker.make_available(options.model)
    async with manager.use(options.model) as base:
        start_s, model = time.monotonic(), base.as_called(options.model)
        request, parser, dropped = await asyncio.to_thread(prepare_answer, model, chat, options, cache_salt)
        for index, earlier in enumerate(chat.exchanges):
            earlier.is_dropped = index in dropped
        exchange.figures = stats = AnswerStats(
            model=short_name(model.name),
            context=model.context,
            num_prompt_tokens=len(request.prompt),
            num_dropped_messages=sum(1 + bool(chat.exchanges[index].answer) for index in dropped),
        )
        try:
            await _receive(manager.generate(model, [request]), parser, exchange, stats, start_s)
        finally:
            if exchange.ending is None:  # the parser holds back what might begin a marker
                _add(exchange, parser, "", "stop")


async def _receive(
    news: AsyncGenerator[list[tuple[int, Update]], None],
    parser: OutputParser,
    exchange: ChatTurn,
    stats: AnswerStats,
    start_s: float,
) -> None:
    num_first = 0
    async with aclosing(news):
        async for updates in news:
            elapsed_s = time.monotonic() - start_s
            last = updates[-1][1]
            stats.num_tokens += sum(len(update.choices) for _, update in updates)
            stats.num_cached_tokens = last.num_cached_tokens
            if stats.first_token_s is None:
                stats.first_token_s = elapsed_s
                num_first = stats.num_tokens
            else:
                stats.tokens_per_s = (stats.num_tokens - num_first) / (elapsed_s - stats.first_token_s)
            if not exchange.answer:
                stats.reasoning_s = elapsed_s - stats.first_token_s
            _add(exchange, parser, "".join(update.text for _, update in updates), last.finish_reason)
            if last.finish_reason:
                exchange.ending = "length" if last.finish_reason == "length" else "complete"


def _add(exchange: ChatTurn, parser: OutputParser, text: str, finish_reason: str | None) -> None:
    for part in parser.feed(text, finish_reason):
        if part.kind == "reasoning":
            exchange.reasoning += part.text
        else:
            exchange.answer += part.text
