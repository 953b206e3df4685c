"""The lists of the Models tab."""

from collections.abc import Sequence

from nybble.app.hosting.library import QUANTIZATIONS, STORED, LocalModel, short_name
from nybble.app.ui.formatting import time_left
from nybble.app.ui.markup import Html, badge, button, joined, note, progress_bar, row, tag
from nybble.app.ui.models.downloads import ModelDownload
from nybble.app.ui.models.sizes import AUTOMATIC, SizeEstimate
from nybble.app.ui.models.suggestions import Suggestion
from nybble.display import format_bytes

# A token reads every weight once, and a CPU reads some 20 GB a second: beyond this it falls behind a reader.
MAX_BYTES_FOR_A_CPU = 2.5e9
BEST = badge("Best for this machine", "accent")
OLLAMA = badge("In Ollama's store")
CANNOT_CHAT = "It cannot chat, since it has no chat template. It continues a text, under Compare or through the API."
FORMATS = {"plain": "Not quantized", "gptq": "GPTQ", "awq": "AWQ", "fp8": "FP8", "gguf": "GGUF"}


def format_name(format: str) -> str:
    name = format.partition(" (")[0]
    return FORMATS.get(name, name)


def local_row(
    model: LocalModel,
    estimate: SizeEstimate | None,
    wanted: str,
    loaded_as: str | None,
    is_current: bool,
    may_act: bool,
    is_best: bool,
) -> Html:
    """`loaded_as` is its precision, if it is loaded."""
    precision = estimate.precision_for(wanted) if estimate else None
    if loaded_as and (wanted == AUTOMATIC or not precision):
        precision = loaded_as
    actions = [button("Unload", "unload", model.name)] if loaded_as else []
    if not loaded_as or precision != loaded_as:
        actions.append(button("Reload" if loaded_as else "Load", "load", model.name, is_primary=True))
    elif not is_current:
        actions.append(button("Use", "load", model.name, is_primary=True))
    serving = badge(f"{'Serving' if is_current else 'Loaded'} {_spelled(loaded_as)}", "good") if loaded_as else None
    is_mute = estimate and not estimate.has_chat_template and not model.entry.chat_template
    return row(
        short_name(model.name),
        [serving, BEST if is_best else None, OLLAMA if model.stored.place == "ollama" else None],
        [_details(estimate, precision, "on disk"), tag("div.ny-fit.warn", CANNOT_CHAT) if is_mute else None],
        actions if may_act else None,
    )


def suggested_row(suggestion: Suggestion, estimate: SizeEstimate | None, wanted: str, is_best: bool) -> Html:
    details = tag("div", suggestion.about), _details(estimate, wanted, "to download")
    action = button("Download", "download", suggestion.name, is_primary=is_best)
    return row(suggestion.name, BEST if is_best else None, details, action)


def best_of(estimated: Sequence[tuple[str, SizeEstimate | None]]) -> str | None:
    """The last of these that has a useful context with nothing offloaded and, on a CPU, keeps up with a reader."""

    def suits(estimate: SizeEstimate) -> bool:
        precision = estimate.precision_for(AUTOMATIC)
        if not estimate.is_whole(precision):
            return False
        return estimate.is_on_gpu or estimate.fits[precision].weight_bytes <= MAX_BYTES_FOR_A_CPU

    if not all(estimate for _, estimate in estimated):
        return None
    return next((name for name, estimate in reversed(estimated) if estimate and suits(estimate)), None)


def download_row(download: ModelDownload) -> Html:
    name, done, total = download.name, download.num_bytes, download.total_bytes
    if failure := download.work.failure:
        actions = button("Dismiss", "cancel", name), button("Try again", "download", name)
        return row(name, badge("Failed", "bad"), tag("div", failure), actions)
    left = time_left(download.seconds_left)
    status = f"{format_bytes(done)} of {format_bytes(total)}{left}" if total else "Checking that it can run here"
    details = progress_bar(done / total if total else None), tag("div.ny-dim", status)
    return row(name, None, details, button("Cancel", "cancel", name))


def change_note(activity: str | None, failure: str | None) -> Html | None:
    if activity:
        return note([tag("div", f"{activity}. Answers that are under way finish first."), progress_bar(None)])
    return note([tag("div", failure), button("Dismiss", "dismiss", "message")], "bad") if failure else None


def _details(estimate: SizeEstimate | None, precision: str | None, place: str) -> Html:
    if estimate is None:
        return tag("div.ny-dim", "Checking whether it fits…")
    if estimate.problem:
        return tag("div.ny-fit.bad", estimate.problem)
    billions = estimate.num_weights / 1e9
    weights = f"{billions:.1f} billion" if billions >= 1 else f"{1000 * billions:.3g} million"
    summary = f"{format_name(estimate.format)} · {weights} weights · {format_bytes(estimate.stored_bytes)} {place}"
    return joined(tag("div.ny-dim", summary), _verdict(estimate, estimate.precision_for(precision or STORED)))


def _verdict(estimate: SizeEstimate, precision: str) -> Html:
    fit, how = estimate.fits[precision], _spelled(precision)
    if fit.problem:
        return tag("div.ny-fit.bad", f"Cannot load {how}. {fit.problem}")
    if not fit.context:
        return tag("div.ny-fit.bad", f"Too large {how}: its weights take {format_bytes(fit.weight_bytes)}")
    share = "its full context" if fit.context == estimate.context and not estimate.context_note else "a context"
    text = f"Fits {how} in {format_bytes(fit.weight_bytes)}, with {share} of {fit.context:,} tokens"
    notes = [estimate.context_note] if estimate.context_note else []
    if fit.offloaded_bytes:
        notes.insert(0, f"{format_bytes(fit.offloaded_bytes)} of that is offloaded to host memory, which is slower.")
    if notes:
        return tag("div.ny-fit.warn", f"{text}. {' '.join(notes)}")
    return tag("div.ny-fit." + ("good" if estimate.is_roomy(precision) else "warn"), text)


def _spelled(precision: str) -> str:
    return f"as {QUANTIZATIONS.get(precision, 'stored')}"
