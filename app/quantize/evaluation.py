"""`nybble eval`: a model as the engine serves it, against a base that runs as exactly as the engine can.

They run one after the other, so only one has to fit in memory. The base's logits wait in a temporary file.
"""

import gc
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import torch

from nybble.app.llm import LLM
from nybble.engine.machine import usable_cores
from nybble.engine.options import EngineOptions
from nybble.engine.startup import online_quantization, open_checkpoint
from nybble.errors import CheckpointError, OptionError
from nybble.files import atomic_write
from nybble.kernels.gpu import gpu_problem
from nybble.kernels.threads import torch_threads
from nybble.models.tokenization.tokenizer import Tokenizer, load_tokenizer
from nybble.quant.calibration.chunker import Chunker, take
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.calibration.records import Sample
from nybble.quant.calibration.seen import RUN_TOKENS, SeenText, tokens_digest
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.calibration.text_files import read_samples
from nybble.quant.divergence import Comparison, Tally
from nybble.quant.pipeline.options import DEFAULT_SEQ_LEN, REPORT_FILE
from nybble.quant.pipeline.progress import OnProgress, Progress
from nybble.quant.pipeline.report import Divergence, EvaluationReport, LayerError

TEXT_ONLY: dict[str, Any] = {"language_model_only": True, "mmproj": None, "speculative_model": "none"}
LAYER_WINDOWS = 2  # errors of hidden states vary little between windows


def evaluate(
    model: str,
    base: str,
    text: Path,
    options: EngineOptions,
    samples: int = 16,
    seq_len: int | None = None,
    by_layer: bool = True,
    on_progress: OnProgress = lambda progress: None,
    logits_folder: Path | None = None,
) -> EvaluationReport:
    """`logits_folder` keeps the base's logits for later calls, which must have the same base."""
    if samples < 1:
        raise OptionError(f"--samples must be at least 1, not {samples}.")
    if options.max_drafts:
        raise OptionError("eval generates nothing, so it has no use for --speculative-model. Leave it out.")
    content = read_samples(text)
    if options.tokenizer or options.tokenizer_revision:
        raise OptionError("eval reads the text with the base's tokenizer. Leave --tokenizer and its revision out.")
    checkpoint = open_checkpoint(model, options)
    ours = SourceModel(checkpoint, online_quantization(checkpoint, options.quantization))
    theirs = SourceModel(open_checkpoint(base, EngineOptions(download_dir=options.download_dir)))
    tokenizer = _shared_tokenizer(ours, theirs, options.trust_remote_code)
    usual = min(DEFAULT_SEQ_LEN, options.max_model_len or DEFAULT_SEQ_LEN)
    length = min(source.window_length(seq_len, usual) for source in (ours, theirs))
    if length > (options.max_model_len or length):
        raise OptionError(f"--max-model-len is less than a window of {length} tokens. Raise it, or lower --seq-len.")
    chunker = Chunker(tokenizer, theirs.config.vocab_size, length, restarts=False)
    seen = _seen_by(ours, content, text, chunker) | _seen_by(theirs, content, text, chunker)
    windows, scored, notes = _unseen_windows(content, text, chunker, seen, samples * length)
    size, base_size = ours.size(), theirs.size()
    with torch_threads(options.threads or usable_cores()), torch.no_grad():
        options = replace(options, max_model_len=options.max_model_len or length)
        divergence, stats = _through_engine(ours, theirs, windows, scored, options, on_progress, logits_folder)
        backend = stats["backend"]
        options = replace(options, kv_cache_dtype=stats["kv_cache_dtype"])
        layers, layer_notes = _by_layer(ours, theirs, windows[:LAYER_WINDOWS], backend) if by_layer else ([], [])
    shown = {key: getattr(options, key) for key in ("dtype", "kv_cache_dtype", "quantization")}
    return EvaluationReport(
        model=model,
        base=base,
        size=size,
        base_size=base_size,
        text=text.name,
        divergence=divergence,
        layers=layers,
        notes=[*notes, *layer_notes],
        engine={"backend": backend, **shown},
    )


def _seen_by(model: SourceModel, content: Sequence[Sample], path: Path, chunker: Chunker) -> SeenText:
    source = model.files
    if seen := SeenText.read(source):
        return seen
    # nybble 0.1 kept only one hash of all the tokens. Cutting this file as it did shows whether they came from it.
    summary = (source.read_json(REPORT_FILE) or {}).get("calibration")
    if not isinstance(summary, dict) or type(summary.get("num_tokens")) is not int:
        return SeenText()
    num_tokens = summary["num_tokens"]
    model_card = source.read_text("README.md") if source.has("README.md") else ""
    stated = re.search(r"nybble quantize .*--seq-len (\d+)", model_card)
    length = int(stated[1]) if stated else model.window_length(None, DEFAULT_SEQ_LEN)
    cuts = replace(chunker, length=max(length, 2), restarts=True).windows(content, str(path), num_tokens)
    windows = [window for _, window in take(cuts, num_tokens)]
    if summary.get("text") == path.name or tokens_digest(windows) == summary.get("tokens_sha256"):
        return SeenText.of(windows)
    return SeenText()


def _unseen_windows(
    content: Sequence[Sample], path: Path, chunker: Chunker, seen: SeenText, num_tokens: int
) -> tuple[list[list[int]], list[list[bool]], list[str]]:
    """The first that have tokens which calibration did not see, which tokens those are, and a note on the others."""
    windows, scored = [], []
    num_seen, missing = 0, num_tokens
    marks: dict[int, Iterator[bool]] = {}  # of each whole sample, since a run may straddle two windows
    max_tokens = num_tokens + RUN_TOKENS * len(seen.hashes)
    for index, whole in chunker.windows(content, str(path), max_tokens):
        if index not in marks:
            marks[index] = iter(seen.unseen(chunker.tokens(content[index], str(path), max_tokens)))
        unseen = list(islice(marks[index], len(whole)))[:missing]
        num_seen += unseen.count(False)
        if any(unseen[1:]):
            windows.append(whole[:missing])
            scored.append(unseen)
            missing -= len(unseen)
        if missing < 2:
            break
    if not windows and num_seen:
        raise OptionError(f"The model was calibrated on all of {path}, so it would score too well. Give other text.")
    if not windows:
        raise OptionError(f"{path} has no sample of more than one token. Give more text.")
    note = f"{num_seen:,} tokens of {path.name} were in the calibration text, and are not scored."
    return windows, scored, [note] if num_seen else []


def _shared_tokenizer(ours: SourceModel, theirs: SourceModel, trust_remote_code: bool) -> Tokenizer | None:
    first, second = (load_tokenizer(source.files, trust_remote_code) for source in (theirs, ours))
    vocabularies = [tokenizer.inner.get_vocab() for tokenizer in (first, second) if tokenizer] or [{}]
    # Some quantizers add a padding token, which no text has.
    same = all(vocabularies[-1].get(token) == token_id for token, token_id in vocabularies[0].items())
    sizes = ours.config.vocab_size, theirs.config.vocab_size
    if not same or sizes[0] != sizes[1]:
        how = "" if sizes[0] == sizes[1] else f" (vocab_size {sizes[0]} and {sizes[1]})"
        raise OptionError(
            f"{ours.files.name} and {theirs.files.name} have different tokens{how}, so their predictions cannot be "
            "compared. Give --against the model that the other was made from."
        )
    return first or second


def _through_engine(
    ours: SourceModel,
    theirs: SourceModel,
    windows: Sequence[list[int]],
    scored: Sequence[list[bool]],
    options: EngineOptions,
    on_progress: OnProgress,
    logits_folder: Path | None,
) -> tuple[Divergence, dict[str, Any]]:
    options = replace(options, generation_config="vllm")  # nothing is generated, so none of its keys is in the way
    kept = {key: getattr(options, key) for key in ("backend", "threads", "trust_remote_code", "generation_config")}
    kept["download_dir"] = options.download_dir
    kept["max_model_len"] = longest = max(map(len, windows))
    start = time.monotonic()
    tally = Tally()

    def tracked(activity: str, already: int) -> Iterator[list[int]]:
        for done, window in enumerate(windows, already):
            left = (time.monotonic() - start) * (2 * len(windows) - done) / done if done else None
            on_progress(Progress(activity, done / (2 * len(windows)), left))
            yield window

    def run_base(spool: IO[bytes]) -> None:
        llm = LLM(theirs.files.name, dtype="float32", kv_cache_dtype="float32", max_num_seqs=1, **kept | TEXT_ONLY)
        for window in tracked("Running the base", 0):
            _spool(llm.logits(window), spool)

    with _spooled(run_base, logits_folder and logits_folder / f"{tokens_digest(windows)}.logits") as spool:
        gc.collect()
        llm = LLM(ours.files.name, **asdict(options) | TEXT_ONLY)
        if (fitting := llm.stats()["max_model_len"]) < longest:
            raise OptionError(
                f"The KV cache holds {fitting} tokens, and a window has {longest}. Enlarge it, or lower --seq-len."
            )
        for window, marks in zip(tracked("Running the model", len(windows)), scored, strict=True):
            logits = llm.logits(window)
            expected = torch.empty_like(logits)
            spool.readinto(expected.numpy().data)
            tally.add(window, [(expected, logits)], marks)
    return tally.result(), llm.stats()


@contextmanager
def _spooled(write: Callable[[IO[bytes]], None], kept: Path | None) -> Iterator[Any]:
    """What `write` writes, open for reading."""
    if kept and not kept.exists():
        with atomic_write(kept) as file:
            write(file)
    with kept.open("rb") if kept else tempfile.TemporaryFile() as spool:
        if not kept:
            write(spool)
            spool.seek(0)
        yield spool


def _spool(logits: torch.Tensor, spool: IO[bytes]) -> None:
    try:
        spool.write(logits.numpy().data)
    except OSError as error:
        raise OptionError(
            f"Cannot keep the base's logits in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a larger disk, or lower --samples."
        ) from None


def _by_layer(
    ours: SourceModel, theirs: SourceModel, windows: Sequence[list[int]], backend: str
) -> tuple[list[LayerError], list[str]]:
    """The engine does not show its hidden states, so these come from the weights alone, in float32."""
    different = "There is no error per layer, because the two models have different layers."
    if len({(config.family, config.num_layers, config.hidden_size) for config in (ours.config, theirs.config)}) > 1:
        return [], [different]
    gc.collect()
    device = torch.device("cuda" if backend != "cpu" and not gpu_problem() else "cpu")
    try:
        base, model = (LayerwiseModel(source, device, torch.float32) for source in (theirs, ours))
    except CheckpointError:  # both have just run in the engine
        return [], ["There is no error per layer, because this model cannot be run one layer at a time."]
    if base.mapping.shared_kv != model.mapping.shared_kv:
        return [], [different]
    return Comparison(base, model, windows).layer_errors, []
