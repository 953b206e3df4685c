"""Calibration text that the model writes for itself, through the engine."""

import gc
import logging
import random
import time
from collections.abc import Iterator
from itertools import islice

import torch

from nybble.app.llm import LLM
from nybble.app.quantize.prompts import openings
from nybble.engine.sampling_params import SamplingParams
from nybble.errors import OptionError
from nybble.quant.calibration.chunker import Chunker, take
from nybble.quant.calibration.text import Calibration, Text, from_bundle
from nybble.quant.pipeline.progress import Progress
from nybble.quant.pipeline.quantizer import Quantizer

log = logging.getLogger(__name__)

ORIGIN = "text that the model wrote"
QUANTIZATIONS = (None, "int8", "int4")  # the first that fits
MAX_NUM_SEQS = {"cpu": 32, "cuda": 128}
# A rule and not a timing, so that the same command always chooses the same text.
CPU_WEIGHT_TOKENS_PER_THREAD_SECOND = 3e10
MAX_WRITING_S = 1800


def generate_text(run: Quantizer) -> Calibration:
    """Where the model is too large or too slow for that, the bundled text, with a note that says so."""
    budget = run.budget
    num_tokens = budget.used + budget.held_back
    seconds = run.source.num_weights * num_tokens / CPU_WEIGHT_TOKENS_PER_THREAD_SECOND / torch.get_num_threads()
    if run.device.type == "cpu" and seconds > MAX_WRITING_S:
        return _bundled(run, f"would take about {seconds / 60:.0f} minutes to write its own on this CPU")
    run.on_progress(Progress("Loading the model to write calibration text", 0.0, None))
    llm = _load(run)
    if llm is None:
        return _bundled(run, "does not fit in memory to write its own, even in 4 bits")
    windows = enumerate(_generate(run, llm, num_tokens))
    del llm
    gc.collect()
    torch.cuda.empty_cache()
    # Held back first, so that it has every kind of opening and the last, cut window is not among it.
    held_back = [window for _, window in take(windows, budget.held_back)]
    used = [window for _, window in take(windows, budget.used)]
    return Calibration(Text(ORIGIN, used), Text(ORIGIN, held_back))


def _bundled(run: Quantizer, reason: str) -> Calibration:
    log.info("Using the bundled calibration text: the model %s. --calibration gives it more.", reason)
    return from_bundle(run.chunker, run.budget)


def _load(run: Quantizer) -> LLM | None:
    for quantization in QUANTIZATIONS:
        try:
            llm = LLM(
                run.source.files.name,
                backend="cpu" if run.device.type == "cpu" and torch.cuda.is_available() else "auto",
                quantization=quantization,
                kv_cache_dtype="int8",
                language_model_only=True,
                generation_config="vllm",  # its rules would bend the model's own distribution
                max_model_len=run.chunker.length,
                max_num_seqs=MAX_NUM_SEQS[run.device.type],
                threads=torch.get_num_threads(),
                trust_remote_code=run.options.trust_remote_code,
                deterministic=run.device.type == "cuda",
            )
        except OptionError:  # these options are valid, so it is memory that is lacking
            continue
        if quantization:
            log.info("The model writes its calibration text as %s, to fit in memory.", quantization)
        return llm
    return None


def _generate(run: Quantizer, llm: LLM, num_tokens: int) -> list[list[int]]:
    """Each batch is saved, and a rerun skips the prompts and seeds that were used."""
    windows = (run.workspace.read_json("written") or {}).get("windows", [])
    length = run.chunker.length
    seeds = random.Random(run.options.seed)
    seeded = ((prompt, seeds.getrandbits(31)) for prompt in _prompts(run.chunker, run.options.seed))
    prompts = islice(seeded, len(windows), None)
    start = time.monotonic()
    done = earlier = sum(map(len, windows))
    # Cutting at the end of the held-back text may waste most of a window.
    while (missing := num_tokens + length - done) > 0:
        left = (time.monotonic() - start) * missing / (done - earlier) if done > earlier else None
        run.on_progress(Progress("Writing calibration text", done / (done + missing), left))
        batch = list(islice(prompts, min(-(-missing // length), MAX_NUM_SEQS[run.device.type])))
        # The model's own distribution, uncut: rare tokens are where a quantized model goes wrong.
        params = [
            SamplingParams(seed=seed, max_tokens=length - len(prompt), min_tokens=(length - len(prompt)) // 4)
            for prompt, seed in batch
        ]
        for result in llm.generate([prompt for prompt, _ in batch], params):
            windows.append([*result.prompt_token_ids, *result.outputs[0].token_ids])
        run.workspace.write_json("written", {"windows": windows})
        done = sum(map(len, windows))
    return windows


def _prompts(chunker: Chunker, seed: int) -> Iterator[list[int]]:
    if chunker.tokenizer is None:
        choose = random.Random(seed)
        while True:
            yield [choose.randrange(chunker.vocab_size)]
    max_tokens = max(chunker.length // 2, 1)
    for opening in openings(seed, chunker.can_chat):
        yield chunker.tokens(opening, "A prompt for calibration text", max_tokens)[:max_tokens]
