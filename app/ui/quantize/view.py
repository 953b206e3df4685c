"""The Quantize tab's jobs, results and report."""

from nybble.app.hosting.library import LocalModel, short_name
from nybble.app.ui.formatting import closeness, format_name, time_left
from nybble.app.ui.markup import Html, badge, button, joined, note, progress_bar, row, section, table, tag, tiles
from nybble.app.ui.plot import line_plot
from nybble.app.ui.quantize.jobs import UnfinishedJob
from nybble.app.ui.quantize.reports import report_of
from nybble.app.ui.quantize.wording import in_fields
from nybble.app.ui.stored import StoredFileError
from nybble.display import format_bytes
from nybble.quant.pipeline.engines import ENGINES
from nybble.quant.pipeline.report import Estimate, QuantizationReport

MIN_SHOWN_FRACTION = 0.03
PAUSED = "It continues after its last finished layer."
NOTHING_YET = (
    "Quantizing stores a model's weights in fewer bits, so that it takes less memory and answers faster. Your jobs "
    "and their results appear here, each with a report of what it cost in accuracy. A job goes on if you close the tab."
)


def jobs_and_results(jobs: list[UnfinishedJob], models: list[LocalModel], served: str | None, may_manage: bool) -> Html:
    """A result is on disk a moment before its process ends, and until then it shows only as a job."""
    unfinished = {job.name for job in jobs}
    results = [result_row(model, model.name == served, may_manage) for model in models if model.name not in unfinished]
    return joined(
        note(NOTHING_YET) if may_manage and not jobs and not results else None,
        section("Jobs", None, [*map(job_row, jobs)]),
        section("Results", None, results),
    )


def job_row(job: UnfinishedJob) -> Html:
    name, now = job.name, job.progress
    if job.settings is None:
        return row(name, badge("Cannot be opened", "bad"), tag("div", job.problem), None)
    origin = tag("div.ny-dim", f"From {short_name(job.settings.model)}")
    if now:
        left = time_left(now.seconds_left)
        # A quick method spends nearly all its time in one last step, and would seem stuck.
        fraction = now.fraction if now.fraction >= MIN_SHOWN_FRACTION else None
        done = f": {fraction:.0%}" if fraction else ""
        details = origin, progress_bar(fraction), tag("div", f"{now.activity}{done}{left}")
        return row(name, badge("Running", "accent"), details, button("Cancel", "cancel", name))
    state = badge("Failed", "bad") if job.problem else badge("Paused")
    discard = button("Discard", "discard", name, question=f"Discard {name}, and the layers that it has finished?")
    actions = discard, button("Resume", "resume", name, kind="primary")
    return row(name, state, [origin, tag("div", in_fields(job.problem or PAUSED))], actions)


def refusal_note(problem: str | None) -> Html | None:
    dismiss = button("Dismiss", "dismiss", "refusal")
    return note([tag("div", f"The job did not start. {in_fields(problem)}"), dismiss], "bad") if problem else None


def result_row(model: LocalModel, is_served: bool, may_manage: bool) -> Html:
    try:
        report = report_of(model)
    except StoredFileError as error:
        return row(short_name(model.name), None, tag("div.ny-fit.bad", str(error)), None)
    sizes = f"{format_bytes(report.size.num_bytes)}, from {format_bytes(report.base_size.num_bytes)}"
    bits = f"{report.size.bits_per_weight:.3g} bits a weight"
    engines = [ENGINES[name].label for name, objection in report.engines.items() if name in ENGINES and not objection]
    summary = [
        tag("div.ny-dim", f"{bits} · {sizes} · compared with the original: {closeness(report.divergence.kl.mean)}"),
        tag("div.ny-dim", f"Loads in {', '.join(engines)}") if engines else None,
        tag("div.ny-dim.ny-path", str(model.folder)) if may_manage else None,
    ]
    serve = button("Serve", "serve", model.name, kind="primary") if may_manage and not is_served else None
    serving = badge("Serving", "good") if is_served else None
    return row(short_name(model.name), serving, summary, [button("Report", "report", model.name), serve])


def report_view(name: str, report: QuantizationReport) -> Html:
    divergence, size, base = report.divergence, report.size, report.base_size
    agreement, kl = divergence.top1_agreement, divergence.kl
    measured = [
        ("Size", format_bytes(size.num_bytes), f"from {format_bytes(base.num_bytes)}"),
        ("Bits per weight", f"{size.bits_per_weight:.2f}", f"from {base.bits_per_weight:.0f}, in the layers"),
        ("Same next token", f"{agreement.mean:.1%}", f"{_error(agreement, '.1%')}as the original"),
        ("KL divergence", f"{kl.mean:.3g}", f"{_error(kl, '.2g')}{closeness(kl.mean)}"),
        ("Perplexity", f"{divergence.perplexity.mean:,.2f}", f"from {divergence.base_perplexity.mean:,.2f}"),
    ]
    about = (
        f"Made from {report.base} by the method {report.method}, in the {format_name(report.format)} format. Measured "
        f"against the original on {divergence.num_tokens:,} tokens of {report.text}. KL divergence is how far the "
        "predictions moved, and 0 is not at all. Perplexity is how much the text surprises a model, so lower is better."
    )
    heading = tag("div.ny-heading", tag("h3", f"Report on {short_name(name)}"))
    notes = [note(in_fields(text), "warn") for text in report.notes]
    return joined(heading, tiles(measured), tag("p.ny-dim", about), notes, _layer_errors(report))


def _layer_errors(report: QuantizationReport) -> Html:
    lines = {
        "the layer's own": [(layer.layer, 100 * layer.own) for layer in report.layers],
        "accumulated so far": [(layer.layer, 100 * layer.accumulated) for layer in report.layers],
    }
    rows = [(str(layer.layer), f"{layer.own:.2%}", f"{layer.accumulated:.2%}") for layer in report.layers]
    figures = tag(
        "details",
        tag("summary", "The error of each layer, in figures"),
        table(("Layer", "Own error", "Accumulated"), rows),
    )
    return joined(line_plot("Error, in %", lines, (0, max(len(rows) - 1, 1)), "layer"), figures)


def _error(estimate: Estimate, form: str) -> str:
    return "" if estimate.standard_error is None else f"± {estimate.standard_error:{form}}, "
