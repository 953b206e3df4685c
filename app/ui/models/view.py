"""The rows of the Models tab."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from nybble.app.hosting.library import QUANTIZATIONS, STORED, LocalModel, short_name
from nybble.app.hosting.removal import Removal
from nybble.app.hosting.unusable import UnusableModel
from nybble.app.ui.formatting import format_precision, time_left
from nybble.app.ui.markup import Content, Html, badge, button, note, progress_bar, question, row, tag
from nybble.app.ui.models.downloads import ModelDownload
from nybble.app.ui.models.gguf_files import best_file
from nybble.app.ui.models.sizes import AUTOMATIC, SizeEstimate
from nybble.app.ui.models.suggestions import Suggestion
from nybble.display import format_bytes, format_count, format_names
from nybble.models.checkpoint.hub_cache import hub_name_in

BEST = badge("Best for this machine", "accent")
CHECKING = tag("div.ny-dim", "Checking whether it fits…")
CANNOT_CHAT = "It cannot chat, since it has no chat template. It continues a text, under Compare or through the API."
PLACES = {"folder": "On disk", "hub": "Hugging Face cache", "ollama": "Ollama's store"}


@dataclass(frozen=True)
class Standing:
    """How a model on this machine stands with the server and the visitor."""

    loaded_as: str | None = None  # its precision, if it is loaded
    is_current: bool = False
    is_best: bool = False
    missing_base: str | None = None  # of an adapter
    may_manage: bool = True
    is_ours: bool = False  # to remove


def local_row(model: LocalModel, estimate: SizeEstimate | None, wanted: str, standing: Standing) -> Html:
    stored, loaded_as = model.stored, standing.loaded_as
    precision = estimate.precision_for(wanted) if estimate else None
    if loaded_as and (wanted == AUTOMATIC or not precision):
        precision = loaded_as
    badges = [BEST if standing.is_best else None, _abilities(estimate)]
    if loaded_as:
        badges.insert(0, badge(f"{'Serving' if standing.is_current else 'Loaded'} {_spelled(loaded_as)}", "good"))
    if standing.missing_base:
        verdict: Content = _problem(f"Its base model, {standing.missing_base}, is not on this machine.")
    elif estimate and estimate.problem:
        badges.append(badge("Damaged" if estimate.is_damaged else "Cannot run", "bad"))
        verdict = _problem(estimate.problem.replace(str(stored.path), short_name(model.name)))
    else:
        is_mute = estimate and not estimate.has_chat_template
        verdict = _verdict(estimate, precision or STORED), tag("div.ny-fit.warn", CANNOT_CHAT) if is_mute else None
    details = [_summary(model, estimate), verdict, _adapters(model)]
    if not standing.may_manage:
        return row(short_name(model.name), badges, details, None)
    actions = _local_actions(model, estimate, precision, standing)
    return row(short_name(model.name), badges, [details, _place(stored.place, str(stored.path))], actions)


def _local_actions(
    model: LocalModel, estimate: SizeEstimate | None, precision: str | None, standing: Standing
) -> Iterator[Content]:
    name, loaded_as = model.name, standing.loaded_as
    is_damaged = bool(estimate and estimate.is_damaged)
    if model.stored.place == "hub" and model.stored.revision is None and not is_damaged:
        yield button("Verify", "download", model.stored.name, kind="quiet")
    if standing.is_ours:
        yield button("Remove", "ask", name, kind="quiet")
    if model.stored.place == "hub" and model.stored.revision is None and is_damaged:
        yield button("Repair", "download", model.stored.name, kind="primary")
    if standing.missing_base:
        if hub_name_in(standing.missing_base):
            yield button("Download base", "download", standing.missing_base, kind="primary")
    elif loaded_as:
        yield button("Unload", "unload", name)
        if precision != loaded_as:
            yield button("Reload", "load", name, kind="primary")
        elif not standing.is_current and not (estimate and estimate.pools):
            yield button("Use", "load", name, kind="primary")
    elif not (estimate and estimate.problem):
        fits = not estimate or estimate.fits[precision or STORED].context
        yield button("Load", "load", name, kind="primary" if fits else "")


def unusable_row(model: UnusableModel, is_ours: bool) -> Html:
    actions = [button("Remove", "ask", model.name, kind="quiet")] if is_ours and model.is_model else []
    if model.place == "hub":
        actions.append(button("Repair", "download", model.name, kind="primary"))
    state = badge(model.state, "bad" if model.is_model else "")
    details = _problem(model.problem.replace(str(model.path), model.name)), _place(model.place, str(model.path))
    return row(model.name, state, details, actions)


def removal_question(name: str, removal: Removal, dependents: Sequence[str]) -> Html:
    is_link = removal.location.is_symlink() and removal.location in removal.paths
    details = [
        tag("p", f"That frees {format_bytes(removal.num_bytes)}, and cannot be undone."),
        _place("Only the link" if is_link else "The model", str(removal.location)),
        [_place("Its converted copy", str(folder)) for folder in removal.converted],
        tag("p", f"These need it, and will no longer load: {format_names(dependents)}.") if dependents else None,
    ]
    return question(f"Remove {short_name(name)}?", details, button("Yes, remove", "remove", name, kind="danger"))


def suggested_row(suggestion: Suggestion, estimate: SizeEstimate | None, wanted: str, is_best: bool) -> Html:
    sizes = f"{_count(suggestion.num_weights)} · {format_bytes(2 * suggestion.num_weights)} to download"
    details = tag("div", suggestion.about), tag("div.ny-dim", sizes), _verdict(estimate, wanted)
    action = button("Download", "download", suggestion.name, kind="primary" if is_best else "")
    return row(suggestion.name, [BEST if is_best else None, _abilities(suggestion)], details, action)


def best_of(estimated: Sequence[tuple[str, SizeEstimate | None]]) -> str | None:
    """The last of these that has a useful context with nothing offloaded, and keeps up with a reader."""

    def suits(estimate: SizeEstimate) -> bool:
        precision = estimate.precision_for(AUTOMATIC)
        return estimate.is_whole(precision) and estimate.is_brisk(precision)

    if not all(estimate for _, estimate in estimated):
        return None
    return next((name for name, estimate in reversed(estimated) if estimate and suits(estimate)), None)


def download_row(download: ModelDownload, may_load: bool) -> Html:
    name, done, total = download.name, download.num_bytes, download.total_bytes
    dismiss = button("Dismiss", "cancel", name, kind="quiet")
    if failure := download.work.failure:
        actions = dismiss, button("Try again", "download", name)
        return row(name, badge("Failed", "bad"), tag("div", failure, role="alert"), actions)
    if download.listed_name:
        status = tag("div.ny-dim", f"All {format_bytes(total)} are here and checked.", role="status")
        load = button("Load now", "load", download.listed_name, kind="primary") if may_load else None
        return row(name, badge("Downloaded", "good"), status, [dismiss, load])
    left = time_left(download.seconds_left)
    progress = (
        f"{format_bytes(done)} of {format_bytes(total)}{left}" if total else "Asking the hub, and checking the files"
    )
    details = progress_bar(done / total if total else None), tag("div.ny-dim", progress)
    return row(name, None, details, button("Cancel", "cancel", name))


def file_rows(download: ModelDownload, present: Collection[str], running: Collection[str]) -> list[Html]:
    """A repository's GGUF files, below a row for the repository itself."""
    about = tag("div.ny-dim", f"It has {format_count(len(download.files), 'GGUF model')}. Choose one.")
    rows = [row(download.name, None, about, button("Close", "cancel", download.name, kind="quiet"))]
    best = best_file(download.files)
    for file in reversed(download.files):
        state = "Downloaded" if file.name in present else "Downloading" if file.name in running else None
        badges = tag("span.ny-dim", format_bytes(file.num_bytes)), BEST if file is best else None
        fetch = button("Download", "download", file.name, kind="primary" if file is best else "")
        verdict = _verdict(file.estimate, STORED)
        rows.append(row(file.name.partition(":")[2], badges, verdict, badge(state, "good") if state else fetch))
    return rows


def change_note(activity: str | None, failure: str | None, outcome: str | None = None) -> Html | None:
    if activity:
        return note([tag("div", f"{activity}. Answers that are under way finish first."), progress_bar(None)])
    dismiss = button("Dismiss", "dismiss", "message")
    if failure:
        return note([tag("div", failure), dismiss], "bad")
    return note([tag("div", outcome, role="status"), dismiss], "good") if outcome else None


def _summary(model: LocalModel, estimate: SizeEstimate | None) -> Html:
    stored = model.stored
    parts = [format_bytes(stored.size_bytes), stored.family]
    if stored.base is not None:
        parts.insert(0, f"LoRA adapter of {short_name(stored.base)}" if stored.base else "LoRA adapter")
    elif estimate and not estimate.problem:
        precision = format_precision(estimate.format, estimate.bits)
        if stored.format == "gguf":
            precision = f"{format_precision('gguf', estimate.bits)} {stored.quantization}"
        parts[:0] = precision, _count(estimate.num_weights)
    return tag("div.ny-dim", " · ".join(filter(None, parts)))


def _adapters(model: LocalModel) -> Html | None:
    names = [adapter.lora_name for adapter in model.entry.adapters]
    return tag("div.ny-dim", f"With the adapters {format_names(names)}") if names else None


def _abilities(model: SizeEstimate | Suggestion | None) -> Content:
    return [badge(ability, "ability") for ability in model.abilities] if model else None


def _place(place: str, path: str) -> Html:
    return tag("div.ny-dim.ny-place", f"{PLACES.get(place, place)}: ", tag("span.ny-path", path))


def _count(num_weights: int) -> str:
    billions = num_weights / 1e9
    return f"{billions:.1f} billion weights" if billions >= 1 else f"{1000 * billions:.3g} million weights"


def _problem(text: str) -> Html:
    return tag("div.ny-fit.bad", text)


def _verdict(estimate: SizeEstimate | None, wanted: str) -> Html:
    if estimate is None:
        return CHECKING
    if estimate.problem:
        return _problem(estimate.problem)
    precision = estimate.precision_for(wanted)
    fit, how = estimate.fits[precision], _spelled(precision)
    if fit.problem:
        return _problem(f"Cannot load {how}. {fit.problem}")
    if not fit.context:
        return _problem(f"Too large {how}: its weights take {format_bytes(fit.weight_bytes)}")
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
