"""The files around the weights: config, tokenizer, chat template, generation config and model card."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nybble.files import decode_text
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.file_names import is_tokenizer_file
from nybble.models.checkpoint.hub import HubSource
from nybble.models.checkpoint.ollama import OllamaSource
from nybble.models.checkpoint.source import Source
from nybble.quant.pipeline.checkpoint_plan import CheckpointPlan
from nybble.quant.pipeline.contents import quantization_config
from nybble.quant.pipeline.options import REPORT_FILE
from nybble.quant.pipeline.plan import Specs
from nybble.quant.pipeline.report import QuantizationReport
from nybble.quant.writers.shards import write_durably, write_json

CARRIED_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "NOTICE",
    "NOTICE.txt",
    "NOTICE.md",
    "USE_POLICY.md",
)
# A mirror of the hub may give no listing, so the usual names are asked for above.
LICENCES = re.compile(r"(licen[cs]e|notice)[^/]*", re.IGNORECASE)
LICENCE_KEYS = ("license", "license_name", "license_link")
PLAIN_YAML = re.compile(r"\w([\w .,/+=?&%()-]|:(?=/))*")


def carry_over(checkpoint: Checkpoint, folder: Path) -> None:
    """As they are, unchecked: transformers would refuse to save many a generation config that it loads."""
    source = checkpoint.source
    names = [
        *CARRIED_FILES,
        *(name for name in source.listing() if is_tokenizer_file(name) or LICENCES.fullmatch(name)),
    ]
    # With trust_remote_code, other loaders fail if a module that the config names is missing.
    names += [f"{module}.py" for module in re.findall(r"'(\w+)\.\w+'", str(checkpoint.config.get("auto_map")))]
    for name in filter(source.has, dict.fromkeys(names)):
        (folder / name).parent.mkdir(exist_ok=True)
        # Other loaders stumble on a byte-order mark.
        is_text = name.endswith((".json", ".jinja"))
        write_durably(folder / name, [source.read_text(name).encode() if is_text else source.path(name).read_bytes()])


def write_config(original: Mapping[str, Any], plan: CheckpointPlan, specs: Specs, folder: Path) -> None:
    settings = quantization_config(plan, specs)
    tying = {"tie_word_embeddings": plan.is_tied}
    config = {**original, **tying, "quantization_config": settings}
    for key in ("transformers_weights", "configuration_files"):  # they name files of the source
        config.pop(key, None)
    if "tie_embedding" in config:  # LFM2's spelling, which transformers prefers
        config["tie_embedding"] = plan.is_tied
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = config["text_config"] | tying
        config["text_config"].pop("quantization_config", None)  # the source's
    if config.get("num_nextn_predict_layers") and not plan.model.source.foreign_tensors():
        config["num_nextn_predict_layers"] = 0  # the source has none, or they are left out
    write_json(folder / "config.json", config, allow_nan=True)  # Nemotron's has Infinity
    if plan.format == "gptq":  # auto-gptq reads only this one
        write_json(folder / "quantize_config.json", settings)


def source_name(source: Source) -> str:
    """For a folder that may be published, so without this machine's paths."""
    is_named = isinstance(source.adapter or source, HubSource | OllamaSource)
    return source.name if is_named else Path(source.name).resolve().name


def licence_fields(source: Source) -> dict[str, str]:
    """As the front matter of the original's model card spells them."""
    if source.gguf_name:
        stated = {key: source.gguf.metadata.get(f"general.{key.replace('_', '.')}") for key in LICENCE_KEYS}
        return {key: value for key, value in stated.items() if isinstance(value, str) and PLAIN_YAML.fullmatch(value)}
    original = ""
    if source.has("README.md"):
        original = decode_text(source.path("README.md").read_bytes(), "README.md", errors="replace")
    front = original.split("---")[1] if original.startswith("---") else ""
    return dict(re.findall(r"^(license(?:_name|_link)?): *(\S[^\r\n]*)", front, re.MULTILINE))


def write_card(report: QuantizationReport, source: Source, command: str, folder: Path) -> None:
    metadata = [
        *(f"{key}: {value}" for key, value in licence_fields(source).items()),
        "pipeline_tag: text-generation",
        f"tags: [nybble, {report.format}]",
    ]
    if isinstance(source.adapter or source, HubSource):
        metadata += [f"base_model: {source.name.partition(':')[0]}", "base_model_relation: quantized"]
    sections = [
        "\n".join(["---", *metadata, "---"]),
        f"# {report.base}, quantized",
        f"Made by nybble {report.nybble_version}. The original model's licence applies.",
        f"```sh\n{command}\n```",
        _table(("", ""), report.rows()),
        *report.notes,
        "Which engines load it follows from their loaders' rules, for vLLM and SGLang on NVIDIA GPUs, and holds where "
        "the engine runs the original model.",
        f"The figures compare with the {'source' if report.source_loss else 'original'} in float32, with ± one "
        "standard error. "
        f"`{REPORT_FILE}` has them as JSON.",
        "## Error per layer",
        "A layer's own error is that of what it adds to the hidden state, given the original's input. "
        "The accumulated error is that of the hidden state after it.",
        _table(*report.layer_table()),
    ]
    write_durably(folder / "README.md", ["\n\n".join(sections).encode(), b"\n"])


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows))


def caveats(plan: CheckpointPlan, specs: Specs) -> Iterator[str]:
    """Beside those of the table of engines."""
    if plan.format == "gptq" and (len(set(specs.values())) > 1 or plan.head_name):
        yield "The settings differ by module, so a GPTQ reader must follow `dynamic`, which auto-gptq lacks."
    if plan.defaults.keeps_experts:
        yield (
            "The experts stay unquantized, since transformers reads this family's in no other way. They are most of "
            "the weights, so for another engine leave --for transformers out."
        )
    if plan.defaults.rounds_to_fp8:
        yield "Activations are rounded to FP8 too, since vLLM and SGLang run FP8 experts in no other way."
