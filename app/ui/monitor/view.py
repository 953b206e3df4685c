"""The Monitor tab's figures, and its picture of the KV cache."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from nybble.app.hosting.hosted import COUNTERS, HostedModel
from nybble.app.hosting.library import short_name
from nybble.app.ui.formatting import format_duration, format_precision
from nybble.app.ui.markup import Html, badge, joined, note, row, tag, tiles
from nybble.app.ui.monitor.history import NUM_SAMPLES, SAMPLE_S, History
from nybble.app.ui.plot import line_plot
from nybble.display import format_bytes, format_count
from nybble.engine.block_pool import CACHED, FREE, SHARED, USED

NOW_S, LATELY_S = 3.5, 60
MAX_CELLS = 512
DRAFTERS = {"none": None, "ngram": "n-grams", "mtp": "MTP"}
# A cell of several blocks shows the first of these that it holds.
STATES = {
    SHARED: ("shared", "several sequences read it"),
    USED: ("used", "holds a running sequence"),
    CACHED: ("cached", "kept for a prompt that starts the same"),
    FREE: ("free", "empty"),
}


def summary(every: Sequence[Mapping[str, Any]], history: History) -> Html:
    """Of all models together."""

    def latency(timed: str) -> str:
        mean_s = history.mean_s(timed, LATELY_S)
        return "—" if mean_s is None else format_duration(mean_s)

    total = {name: sum(stats[name] for stats in every) for name in (*COUNTERS, "num_running", "num_waiting")}
    has_drafts = total["num_draft_tokens"] or any(map(_drafter, every))
    swapped = f"{format_count(total['num_swapped_blocks'], 'block')} swapped out"
    steps = f"tokens/s, in {history.rate('num_steps', NOW_S):,.0f} steps/s"
    return tiles(
        [
            ("Throughput", f"{history.rate('num_generated_tokens', NOW_S):,.0f}", steps),
            ("First token", latency("first_token"), "mean of the last minute"),
            ("Between tokens", latency("next_token"), "mean of the last minute"),
            ("Running", f"{total['num_running']:,}", "requests in the batch"),
            ("Queue", f"{total['num_waiting']:,}", "requests that wait"),
            ("Prefix hits", *_prefix_hits(total)),
            ("Preemptions", f"{total['num_preemptions']:,}", swapped),
            ("Drafts accepted", *(_drafts(total) if has_drafts else ("Off", "speculation is not in use"))),
        ]
    )


def resident_row(hosted: HostedModel, is_current: bool, history: History) -> Html:
    assert hosted.model
    stats, info, left_s = hosted.stats(), hosted.model.info, hosted.seconds_until_unload
    offloaded = f"{format_bytes(stats['offloaded_bytes'])} offloaded" if stats["offloaded_bytes"] else ""
    facts = [
        ("Weights", format_bytes(stats["weight_bytes"]), offloaded),
        ("Requests", f"{stats['num_running']:,} running", f"{stats['num_waiting']:,} waiting"),
    ]
    if info.generates:
        used = f"{stats['num_used_blocks'] / stats['num_blocks']:.0%} in use"
        facts += [
            ("Speed", f"{history.rate('num_generated_tokens', NOW_S, stats['model']):,.0f} tokens/s", ""),
            ("KV cache", used, f"of {format_bytes(stats['kv_cache_bytes'])}"),
            ("Prefix hits", *_prefix_hits(stats)),
        ]
    if drafter := _drafter(stats):
        facts.append((f"Drafts accepted, from {drafter}", *_drafts(stats)))
    if num_lookups := stats["num_expert_hits"] + stats["num_expert_misses"]:
        on_cpu = f"{stats['num_cpu_experts']:,} of the {stats['num_expert_misses']:,} misses ran on the CPU"
        figure, lookups = _share(stats["num_expert_hits"], num_lookups, "lookups")
        facts.append(("Expert cache hits", figure, f"{lookups}. {on_cpu}"))
    about = f"{format_precision(info.weights, info.bits)} · {hosted.model.context:,} tokens of context"
    if math.isfinite(left_s) and not hosted.num_running:
        about += f" · unloads in {format_duration(max(left_s, 1))}"
    drawn = (
        tag("div", tag("dt.ny-dim", label), tag("dd", tag("b", figure), " ", tag("span.ny-dim", remark)))
        for label, figure, remark in facts
    )
    badges = badge("Serving", "good") if is_current else None, tag("span.ny-dim", about)
    return row(short_name(stats["model"]), badges, tag("dl.ny-facts", drawn), None)


def plots(history: History) -> Html:
    span = -SAMPLE_S * (NUM_SAMPLES - 1), 0
    recent = [sample for sample in history.samples if history.ago(sample) >= span[0]]
    speeds = {"tokens/s": [(ago, rate) for ago, rate in history.rates("num_generated_tokens") if ago >= span[0]]}
    requests = {
        "running": [(history.ago(sample), sample.num_running) for sample in recent],
        "waiting": [(history.ago(sample), sample.num_waiting) for sample in recent],
    }
    drawn = (
        line_plot(title, lines, span, "seconds") for title, lines in (("Throughput", speeds), ("Requests", requests))
    )
    return tag("div.ny-plots", drawn)


def _drafter(stats: Mapping[str, Any]) -> str | None:
    name = stats.get("speculative_model", "none")
    return DRAFTERS.get(name, short_name(name))


def _drafts(stats: Mapping[str, Any]) -> tuple[str, str]:
    return _share(stats["num_accepted_tokens"], stats["num_draft_tokens"], "tokens")


def _prefix_hits(stats: Mapping[str, Any]) -> tuple[str, str]:
    return _share(stats["num_cached_tokens"], stats["num_prompt_tokens"], "tokens")


def _share(part: int, whole: int, unit: str) -> tuple[str, str]:
    return f"{part / whole:.0%}" if whole else "—", f"{part:,} of {whole:,} {unit}"


def cells(states: bytes) -> tuple[list[int], int]:
    """Each cell's state, and the blocks in a cell. The pool fills from its start, so its free end may be left out."""
    num_touched = len(states.rstrip(bytes([FREE])))
    width = 1 << max(-(-num_touched // MAX_CELLS) - 1, 0).bit_length()
    groups = (states[start : start + width] for start in range(0, min(len(states), width * MAX_CELLS), width))
    return [next(state for state in STATES if state in group) for group in groups], width


def blocks(states: bytes, stats: Mapping[str, Any]) -> Html:
    title = tag("h3", f"KV cache of {short_name(stats['model'])}")
    if not states:
        waiting = "Reading the blocks…" if stats["state"] == "ready" else "No model is loaded, so there are no blocks."
        return joined(tag("div.ny-heading", title), note(waiting))
    shown, width = cells(states)
    size = f"{len(states):,} blocks of {stats['block_size']} tokens, in {stats['kv_cache_dtype']}"
    about = f"{size}, up to {format_bytes(stats['kv_cache_bytes'])}. A square is {format_count(width, 'block')}."
    num_hidden = len(states) - width * len(shown)
    if num_hidden > 0:
        about += f" The last {num_hidden:,}, all free, are not drawn."
    counts = {name: f"{states.count(state):,} {name}" for state, (name, _) in STATES.items()}
    legend = (
        tag("span", tag(f"i.{name}"), tag("b", counts[name]), tag("span.ny-dim", meaning))
        for name, meaning in STATES.values()
    )
    squares = {state: tag(f"i.{name}") for state, (name, _) in STATES.items()}
    picture = tag(
        "div.ny-blocks", (squares[state] for state in shown), role="img", aria_label=", ".join(counts.values())
    )
    heading = tag("div.ny-heading", title, tag("span.ny-dim", about))
    return joined(heading, picture, tag("div.ny-legend", legend), _other_pools(stats))


def _other_pools(stats: Mapping[str, Any]) -> Html | None:
    """Any of them can run out while the picture still has free blocks."""
    pools = [
        f"{group['num_used_blocks']:,} of {group['num_blocks']:,} blocks for layers that see {group['window']:,} tokens"
        for group in stats.get("cache_groups", [])[1:]
    ]
    if stats.get("num_states"):
        pools.append(f"{stats['num_used_states']:,} of {stats['num_states']:,} states for recurrent layers")
    return tag("p.ny-dim", f"Also in use, and not drawn: {'; '.join(pools)}.") if pools else None
