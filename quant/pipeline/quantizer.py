"""The driver: check, choose the text, measure sensitivity, quantize layer by layer, write, and measure the result."""

import logging
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nybble.errors import OptionError
from nybble.kernels.cpu.library import library_problem
from nybble.kernels.gpu import gpu_problem
from nybble.kernels.weights import QuantizedWeight
from nybble.models.layers.moe import Experts
from nybble.models.tokenization.tokenizer import load_tokenizer
from nybble.quant.calibration.activations import HIDDEN, TOKEN_IDS, State, Stream, batch_windows
from nybble.quant.calibration.chunker import Chunker
from nybble.quant.calibration.matmuls import matmul_dtype
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.calibration.seen import SeenText
from nybble.quant.calibration.sensitivity import Sensitivity, pass_back, sample_stride, start_gradients
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.calibration.text import Budget, Calibration, Text, announce, from_bundle, from_file
from nybble.quant.divergence import Comparison
from nybble.quant.folded_scales import write_scales
from nybble.quant.methods.experts import quantize_layer
from nybble.quant.methods.task import Task
from nybble.quant.pipeline.allocation import allocate_bits, check_target, predict_losses
from nybble.quant.pipeline.disk import disk_bytes
from nybble.quant.pipeline.file_destination import FileDestination
from nybble.quant.pipeline.formats import open_format
from nybble.quant.pipeline.gguf_plan import check_family
from nybble.quant.pipeline.measuring_time import measuring_seconds
from nybble.quant.pipeline.model_card import source_name
from nybble.quant.pipeline.options import (
    BUNDLED_KEYWORD,
    DEFAULT_SAMPLES,
    DEFAULT_SEQ_LEN,
    REPORT_FILE,
    QuantizeOptions,
)
from nybble.quant.pipeline.plan import Specs
from nybble.quant.pipeline.progress import OnProgress
from nybble.quant.pipeline.report import ExpertTokens, QuantizationReport, engine_notes, fallback_notes
from nybble.quant.pipeline.source_loss import check_source, left_out, source_loss
from nybble.quant.pipeline.steps import Step, run_steps
from nybble.quant.pipeline.workspace import Destination, Workspace
from nybble.quant.writers.shards import write_json

log = logging.getLogger(__name__)

# An eighth of --samples is held back for the report, within these bounds.
MIN_HELD_BACK_WINDOWS = 4
MAX_HELD_BACK_WINDOWS = 16
# Work on a layer that does not depend on the text, as the number of tokens that would pass through it meanwhile.
ROUNDING_COST = 1500
WRITING_COST = 500


class Quantizer:
    """One run. Making it does the checks, which take seconds. `generate_text` has the model write calibration text."""

    workspace: Workspace
    text: Calibration
    report: QuantizationReport

    def __init__(
        self, options: QuantizeOptions, generate_text: Callable[["Quantizer"], Calibration], on_progress: OnProgress
    ) -> None:
        self.options = options
        self.on_progress = on_progress
        self._generate_text = generate_text
        self.destination = (FileDestination if options.writes_gguf else Destination)(options.out)
        self.device = choose_device(options.device)
        self.source = source = SourceModel(options.model)
        check_source(source)
        if options.writes_gguf:
            check_family(source.config, source.files.name)
        self.model = LayerwiseModel(source, self.device, matmul_dtype(self.device), rounds_inputs=False, is_quick=True)
        tokenizer = load_tokenizer(source.files, options.trust_remote_code)
        self.plan, self.output = open_format(options, self.model, tokenizer)
        length = source.window_length(options.seq_len, DEFAULT_SEQ_LEN)
        self.chunker = Chunker(tokenizer, self.model.config.vocab_size, length, restarts=True)
        self.budget = self._budget()
        self._given_text = self._read_text()
        self._layers = range(self.model.config.num_layers if self.plan.units else 0)  # that are quantized

        # From here on the weights are needed, which may mean a download.
        self.plan.is_tied = source.loader.is_tied
        source.loader.check_dropped_biases()
        self._source_loss = source_loss(source)
        if options.target_size:
            check_target(self.plan, self.output, options.target_size)

    def run(self) -> QuantizationReport:
        with self.destination.workspace(self._inputs()) as self.workspace:
            num_tokens = self._given_text.used.num_tokens if self._given_text else self.budget.used
            self.workspace.check_room(disk_bytes(self.plan, self.output, num_tokens))
            self.plan.resume(self.workspace)
            self._warn()
            self.output.start(self.workspace.output)
            self.text = self._given_text or self._self_written_text()
            if self.plan.needs_text:
                announce(self.text.used, max(self.plan.widths))
            run_steps(list(self._steps()), self.workspace, self.on_progress)
        return self.report

    def _warn(self) -> None:
        """Now, while another choice costs nothing."""
        plan, usual = self.plan, self.plan.default_specs()
        for caveat in self._caveats(plan.choices()[0] if self.options.target_size else usual):
            log.warning("%s", caveat)
        if not self.options.for_engine and (notes := engine_notes(plan.objections(usual), plan.format)):
            log.warning("%s --for ENGINE writes what that engine loads.", " ".join(notes))
        elif self.options.target_size and not self.options.for_engine and not self.options.writes_gguf:
            log.info("Not every engine loads every mix of bits. --for ENGINE keeps to what that engine loads.")
        searches_in_c = plan.format == "trellis" or (plan.method.feedback_sides == 2 and self.device.type == "cpu")
        if searches_in_c and plan.units and (problem := library_problem()):
            log.warning("Rounding runs in torch, which takes longer and loses more. %s", problem)

    def _caveats(self, specs: Specs) -> Iterator[str]:
        if self._source_loss:
            yield self._source_loss
            if self.output.num_bytes(specs) > self.source.size().num_bytes:
                yield "The result is larger than the source, and no more accurate."
        yield from left_out(self.source)
        yield from self.output.caveats(specs)

    def _steps(self) -> Iterator[Step]:
        """A saved run knows only how many of these it has done, so their order is part of the stored state."""
        count, method = self.model.config.num_layers, self.plan.method
        footprint, config = self.source.loader.footprint, self.model.config
        head_in_layers = config.vocab_size * config.hidden_size * count / footprint.weights_of(footprint.projections)
        tokens = self.text.used.num_tokens
        if self.plan.needs_sensitivity:
            sample = tokens / self._stride
            for i in self._layers:
                yield Step("forward", f"Running layer {i + 1} of {count}", sample, partial(self._forward, i))
            yield Step(
                "head", "Running the head", 2 * sample * head_in_layers, self._start_gradients, [f"input-{count}"]
            )
            for i in reversed(self._layers):
                spent = [f"input-{i}", f"gradient-{i + 1}"]
                activity = f"Measuring the sensitivity of layer {i + 1} of {count}"
                yield Step("backward", activity, 3 * sample, partial(self._backward, i), spent)
        layer_cost = method.num_passes * tokens + ROUNDING_COST
        for i in self._layers:
            spent = [f"{name}-{i}" for name in (*method.streams, "sensitivity", "gradient")]
            yield Step("layer", f"Quantizing layer {i + 1} of {count}", layer_cost, partial(self._quantize, i), spent)
        if self.plan.table_specs:
            yield Step("head", "Quantizing the head", ROUNDING_COST * head_in_layers, self._quantize_head)
        spent = ["head", *(f"layer-{i}" for i in self._layers), *(f"{name}-{count}" for name in method.streams)]
        yield Step("write", "Writing the weights", WRITING_COST * (count + head_in_layers), self._write, spent)
        # Two float32 passes over the held-back text, each worth three of the others.
        measuring_cost = 6 * self.text.held_back.num_tokens * (count + head_in_layers)
        expected_s = measuring_seconds(self.model, self.text.held_back.num_tokens)
        yield Step("measure", "Measuring the result", measuring_cost, self._measure, expected_s=expected_s)

    def _forward(self, index: int) -> None:
        stream = self._load_sample("input", index)
        stream.advance(self.model.layer(index))
        # There is one of these for every layer, and gradients need no more precision.
        self._save_stream("input", index + 1, stream, torch.bfloat16)

    def _start_gradients(self) -> None:
        count = len(self._layers)
        gradients = start_gradients(self.model, self._load_sample("input", count), self._generator(count))
        self._save_stream("gradient", count, gradients)

    def _backward(self, index: int) -> None:
        layer = self.model.layer(index)
        inputs = self._load_sample("input", index)
        gradients = self._load_sample("gradient", index + 1)
        sensitivity = pass_back(layer, inputs, gradients)
        self._save_stream("gradient", index, gradients)
        if self.plan.method.needs_sensitivity:
            self.workspace.save(f"sensitivity-{index}", sensitivity.tensors())
        if self.options.target_size:
            losses = predict_losses(self.plan, layer, inputs, sensitivity)
            self.workspace.save(f"losses-{index}", _finite(losses))

    def _quantize(self, index: int) -> None:
        method = self.plan.method
        specs = self.plan.by_projection(self._specs)
        task = Task(self.model.layer(index), specs, self._generator(index), self.plan.tuning_steps, method.equalizes)
        for name in method.streams:
            setattr(task, name, self._load_stream(name, index))
        if method.needs_sensitivity:
            measured = Sensitivity.from_tensors(self.workspace.load(f"sensitivity-{index}"), self.device)
            task.sensitivity = measured.extended(task.exact, self._stride)
        quantize_layer(method, task)
        for name in method.streams:
            self._save_stream(name, index + 1, getattr(task, name))
        self._save_weights(f"layer-{index}", task.weights, dict(task.layer.stored_tensors()) | task.expert_biases)
        if method.equalizes:
            scales = {self.model.published_name(name): values for name, values in task.folded_scales.items()}
            self.workspace.save(f"scales-{index}", scales)
        if task.notes or task.experts:
            experts = {name: asdict(tokens) for name, tokens in task.experts.items()}
            self.workspace.write_json(f"notes-{index}", {"notes": task.notes, "experts": experts})

    def _quantize_head(self) -> None:
        def slices(name: str) -> Iterator[QuantizedWeight]:
            for weight in self.plan.round_table(name, partial(self._load_stream, "rough", len(self._layers))):
                _finite({name: weight.float_scales()})
                yield weight

        tables = (self.output.encode_table(name, slices(name), self._specs) for name in self.plan.table_specs)
        self.workspace.save_entries("head", [entry for entries in tables for entry in entries])

    def _write(self) -> None:
        names = [f"layer-{index}" for index in self._layers]
        if self.plan.table_specs:
            names.append("head")
        self.output.write(ChainMap(*map(self.workspace.open, names)), self._specs, self.workspace.output)
        saved = [f"scales-{index}" for index in self._layers]
        if saved and all(map(self.workspace.has, saved)):  # nybble 0.1 kept none for its layers
            write_scales(ChainMap(*map(self.workspace.load, saved)), self.workspace.output)

    def _measure(self) -> None:
        """Measures the files as they were written, and adds those that describe them."""
        plan, text, folder = self.plan, self.text, self.workspace.output
        result = self.output.result(self._specs, folder)
        base = LayerwiseModel(self.source, self.device, torch.float32, rounds_inputs=False)
        model = LayerwiseModel(result, self.device, torch.float32)
        comparison = Comparison(base, model, text.held_back.windows)
        fallbacks = self._noted("notes")
        experts = {name: ExpertTokens(**tokens) for name, tokens in self._noted("experts").items()}
        objections = plan.objections(self._specs)
        notes = [*engine_notes(objections, plan.format), *self._caveats(self._specs)]
        self.report = QuantizationReport(
            model=self.destination.path.name,
            base=source_name(self.source.files),
            size=result.size(),
            base_size=self.source.size(),
            text=f"{text.held_back.origin}, held back" if plan.needs_text else text.held_back.origin,
            layers=comparison.layer_errors,
            divergence=comparison.divergence(),
            notes=[*notes, *fallback_notes(fallbacks, experts)],
            nybble_version=version("nybble"),
            method=self.options.method if plan.units else "none",
            format=plan.format,
            recipe=self.options.recipe(),
            grids={name: plan.describe(spec) for name, spec in {**self._specs, **plan.table_specs}.items()},
            calibration=text.used.summary() if plan.needs_text else None,
            fallbacks=fallbacks,
            experts=experts,
            engines=objections,
            source_loss=self._source_loss,
        )
        if plan.needs_text:
            SeenText.of(text.used.windows).write(folder)
        write_json(folder / REPORT_FILE, self.report.as_json())
        self.output.describe(self.report, folder)

    def _budget(self) -> Budget:
        options, length = self.options, self.chunker.length
        if self.plan.needs_text:
            samples = options.samples or DEFAULT_SAMPLES[self.device.type]
            held_back = min(max(samples // 8, MIN_HELD_BACK_WINDOWS), MAX_HELD_BACK_WINDOWS)
            return Budget(samples * length, held_back * length)
        if options.calibration or options.samples:
            what = options.method if options.rounds else options.gguf_type
            log.info("%s needs no calibration, so the text serves only to measure the result.", what)
        return Budget(0, (options.samples or MIN_HELD_BACK_WINDOWS) * length)

    def _read_text(self) -> Calibration | None:
        """None where the model is to write it."""
        given = self.options.calibration
        if given is not None and (given != BUNDLED_KEYWORD or Path(given).is_file()):
            return from_file(Path(given), self.chunker, self.budget)
        if given or (not self.plan.needs_text and self.chunker.tokenizer):
            return from_bundle(self.chunker, self.budget)
        return None

    def _self_written_text(self) -> Calibration:
        if saved := self.workspace.read_json("text"):
            return Calibration(Text(**saved["used"]), Text(**saved["held_back"]))
        text = self._generate_text(self)
        self.workspace.write_json("text", asdict(text))
        return text

    def _inputs(self) -> dict[str, Any]:
        """All that the result depends on."""
        files, checkpoint = self.source.files, self.source.checkpoint
        tokenizer_files = filter(files.has, ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"))
        stats = {name: files.path(name).stat() for name in (*checkpoint.weight_files, *tokenizer_files)}
        return {
            "nybble": "0.1.0",  # the first to write this STATE_VERSION, so that an upgrade resumes its runs
            "config": checkpoint.config,
            "files": {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()},
            # Images and archives often give every file one date, and two fine-tunes of a model have one size.
            "weights": self.source.fingerprint(),
            "recipe": self.options.recipe(),
            "device": self.device.type,
            "windows": (self.chunker.length, asdict(self.budget)),
            "text": self._given_text and asdict(self._given_text),
            # They take some of a target size. nybble 0.1 left them out.
            **({"mtp": list(self.source.mtp_tensors)} if self.options.target_size and self.source.mtp_tensors else {}),
        }

    @cached_property
    def _specs(self) -> Specs:
        """With a target size, known once the backward pass is done."""
        if not self.options.target_size:
            return self.plan.default_specs()
        saved = (self.workspace.load(f"losses-{index}") for index in self._layers)
        losses = {name: values.tolist() for layer in saved for name, values in layer.items()}
        return allocate_bits(self.plan, self.output, losses, self.options.target_size)

    def _noted(self, kind: str) -> dict[str, Any]:
        saved = (self.workspace.read_json(f"notes-{index}") or {} for index in self._layers)
        return {name: note for layer in saved for name, note in layer.get(kind, {}).items()}

    def _save_weights(self, name: str, weights: dict[str, QuantizedWeight], unquantized: dict[str, Tensor]) -> None:
        _finite({module: weight.float_scales() for module, weight in weights.items()})
        self.workspace.save(name, self.output.encode(weights, _finite(unquantized), self._specs))

    @cached_property
    def _batches(self) -> list[Tensor]:
        return batch_windows(self.text.used.windows, self.device)

    @cached_property
    def _stride(self) -> int:
        if self.model.mapping.native.find(Experts):
            return 1  # an expert sees few enough tokens as it is
        return sample_stride(self._batches, for_trellis=self.plan.format == "trellis")

    def _load_sample(self, name: str, index: int) -> Stream[State]:
        return self._load_stream(name, index, self._stride)

    def _load_stream(self, name: str, index: int, stride: int = 1) -> Stream[State]:
        if index == 0:
            return self.model.embed(self._batches[::stride])
        states = self.workspace.load_states(f"{name}-{index}")
        if len(states) == len(self._batches):  # nybble 0.1 took no sample
            states = states[::stride]
        for state, token_ids in zip(states, self._batches[::stride], strict=True):
            state[TOKEN_IDS] = token_ids
            if state[HIDDEN].shape[-1] > self.model.config.residual_size:
                _split_wide_state(state, self.model, index)
        return Stream(states, self.device)

    def _save_stream(self, name: str, index: int, stream: Stream[State], dtype: torch.dtype = torch.float32) -> None:
        if not all(state[HIDDEN].sum().isfinite() for state in stream.batches):
            raise FloatingPointError("the hidden states")
        self.workspace.save_states(f"{name}-{index}", stream.batches, dtype)

    def _generator(self, index: int) -> torch.Generator:
        return torch.Generator().manual_seed(self.options.seed * 1009 + index)


def choose_device(name: str) -> torch.device:
    problem = gpu_problem()
    if name == "cuda" and problem:
        raise OptionError(f"--device cuda needs a GPU that torch can use. {problem} Use --device cpu.")
    if name == "auto" and problem and torch.cuda.is_available():
        log.warning("Quantizing on the CPU. %s", problem)
    return torch.device("cpu" if name == "cpu" or problem else "cuda")


def _split_wide_state(state: State, model: LayerwiseModel, index: int) -> None:
    """nybble 0.1 saved Gemma 4's state as one tensor: the hidden state, the token, then the shared keys and values."""
    rest = state[HIDDEN]
    for layer, spec in reversed(model.mapping.shared_kv.items()):
        if layer < index:
            rest, both = rest.tensor_split([-2 * spec.num_kv_heads * spec.head_dim], -1)
            keys, values = both.unflatten(-1, (2, spec.num_kv_heads, spec.head_dim)).permute(2, 0, 3, 1, 4)
            prefix = f"shared_kv_states/{model.config.hf.layer_types[layer]}"
            state.update({f"{prefix}/0": keys, f"{prefix}/1": values})
    state[HIDDEN] = rest[..., : model.config.hidden_size].contiguous()


def _finite(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise FloatingPointError(name)
    return tensors
