"""All that decides a batch's answers, beside its lines. A result is kept only if none of it has changed."""

import json
from collections.abc import Collection
from dataclasses import fields
from functools import partial
from pathlib import Path, PurePath

from nybble.app.hosting.catalog import ModelEntry
from nybble.app.hosting.fingerprint import content_digest, model_files, source_digest
from nybble.models.checkpoint.adapter_source import open_adapter
from nybble.models.generation_config import chosen_settings

# These decide only how quickly an answer comes, so a run that failed for lack of memory can resume with others.
SPEED_OPTIONS = {
    *("max_num_seqs", "max_num_batched_tokens", "block_size", "enable_prefix_caching", "preemption_mode"),
    *("gpu_memory_utilization", "kv_cache_memory", "num_blocks", "swap_space", "cpu_offload_gb"),
    *("speculative_model", "num_speculative_tokens", "enforce_eager", "async_scheduling", "threads"),
    *("enable_lora", "max_loras", "max_lora_rank", "prefix_cache_dir", "prefix_cache_size", "weights_cache_size"),
}
# These say where the files are, which count by what they hold.
FILE_OPTIONS = {"revision", "download_dir", "tokenizer", "tokenizer_revision", "lora_modules", "mmproj"}


def model_key(entry: ModelEntry, own_files: Collection[Path]) -> str:
    """`own_files` are the batch's, which may lie in the model's folder."""
    options = entry.options
    digest_of = partial(content_digest, left_out=own_files, download_dir=options.download_dir)
    # Defaults are left out, so that a new option does not outdate every result.
    names = [field.name for field in fields(options) if getattr(options, field.name) != field.default]
    chosen = {name: getattr(options, name) for name in names if name not in SPEED_OPTIONS | FILE_OPTIONS}
    if options.generation_config not in ("auto", "vllm"):  # a folder, which counts by what it holds
        chosen["generation_config"] = chosen_settings(options.generation_config, {})
    if options.mmproj:
        is_file = Path(options.mmproj).expanduser().is_file()  # or else it is in the model's repository
        chosen["mmproj"] = digest_of(options.mmproj) if is_file else options.mmproj
    if options.tokenizer or options.tokenizer_revision:
        chosen["tokenizer"] = digest_of(options.tokenizer or entry.source, revision=options.tokenizer_revision)
    for adapter in entry.adapters:
        source = open_adapter(adapter.lora_path, options.download_dir)
        chosen[f"adapter {adapter.lora_name}"] = source_digest(source, own_files)
    return json.dumps([digest_of(entry.source, revision=options.revision), entry.chat_template, chosen], sort_keys=True)


def version_1_key(entry: ModelEntry) -> str:
    return f"{PurePath(entry.source).name} {entry.options.quantization}"


def may_have_written(entry: ModelEntry, source: Path, destination: Path, name: str | None) -> bool:
    """Results of version 1 tell only the `name` that their model had, and when the last of them was written."""
    files = model_files(entry.source, (source, destination))
    if any(path.stat().st_mtime > destination.stat().st_mtime for path in files):
        return False
    if not name or name == entry.name:
        return True
    if files and (named := model_files(name)):
        return named[0].parent.samefile(files[0].parent)
    return bool(files)  # a folder may have moved, but a Hugging Face name is the model
