"""All that a GGUF file says beside its weights: the model's name, settings, tokenizer and defaults."""

import re
from collections.abc import Iterator, Sequence
from importlib.metadata import version

from nybble.models.checkpoint.gguf.header import TensorInfo
from nybble.models.config import text_settings
from nybble.models.generation_config import FILE_NAME, gguf_generation_settings, read_generation_config, turn_end_ids
from nybble.models.tokenization.gguf.vocabulary import PREFIX
from nybble.models.tokenization.tokenizer import Tokenizer
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.formats.ggml import STORED
from nybble.quant.gguf.file import encode_data, encode_header, encode_metadata
from nybble.quant.gguf.generation import Generation
from nybble.quant.gguf.settings import Settings
from nybble.quant.gguf.vocabulary import end_metadata, general_name, tokenizer_metadata
from nybble.quant.pipeline.model_card import licence_fields, source_name

QUANTIZATION_VERSION = 2  # of ggml's blocks
# Of a GGUF source: what neither its config nor its tokenizer holds.
CARRIED_KEYS = re.compile(r"general\.sampling\.\w+|tokenizer\.ggml\.(fim_\w+|prefix|suffix|middle)_token_id")


class GgufHeader:
    def __init__(self, model: LayerwiseModel, settings: Settings, tokenizer: Tokenizer | None) -> None:
        self._settings, config, files = settings, model.config, model.source.files
        # As they are stated: a config class has default ids, which are not this vocabulary's.
        stated = text_settings(model.source.checkpoint.config) | {"vocab_size": config.vocab_size}
        vocabulary = tokenizer_metadata(tokenizer, settings.architecture, stated, files.name)
        of_tokenizer = [tokenizer.inner.eos_token_id if tokenizer else None, *turn_end_ids(tokenizer)]
        end_ids = sorted(read_generation_config(files, stated, of_tokenizer, "vllm").end_token_ids)
        ends, self._missed_ends = end_metadata(vocabulary, end_ids)
        tokens = vocabulary.get(PREFIX + "tokens")
        self._has_tokens, self._end_tokens = bool(tokens), [tokens[token_id] for token_id in end_ids] if tokens else []
        generation = gguf_generation_settings(files) if files.gguf_name else files.read_json(FILE_NAME)
        self._generation = Generation(generation or {}, config.vocab_size, files.modelfile)
        of_source = files.gguf.metadata if files.gguf_name else {}
        # The name of a GGUF source's file has its old type in it.
        name = str(of_source.get("general.name") or source_name(files).rpartition("/")[2])
        general = {
            "type": "model",
            "name": general_name(name, tokenizer),
            **{key.replace("_", "."): value.strip("\"' ") for key, value in licence_fields(files).items()},
            "quantized_by": f"nybble {version('nybble')}",
            "quantization_version": QUANTIZATION_VERSION,
        }
        metadata = settings.metadata() | {f"general.{key}": value for key, value in general.items()}
        metadata |= {key: value for key, value in of_source.items() if CARRIED_KEYS.fullmatch(key)}
        self._metadata = encode_metadata(metadata | self._generation.metadata() | vocabulary | ends)

    def encode(self, infos: Sequence[TensorInfo], file_type: int) -> bytes:
        """With the constants, which are the first tensors. It is as long whatever the types are."""
        constants = self._settings.constants
        first = [TensorInfo(name, STORED["F32"], tuple(values.shape), 0) for name, values in constants.items()]
        header = encode_header(self._metadata + encode_metadata({"general.file_type": file_type}), [*first, *infos])
        return b"".join([header, *(data for info in first for data in encode_data(info, [constants[info.name]]))])

    def modelfile(self, file_name: str) -> str:
        return self._generation.modelfile(file_name, self._end_tokens)

    def notes(self) -> Iterator[str]:
        yield from self._settings.notes
        if not self._has_tokens:
            yield "The model has no tokenizer, so the file takes only token ids."
        if self._missed_ends:
            yield f"llama.cpp does not stop at {', '.join(self._missed_ends)}. nybble and Ollama do."
        if commands := self._generation.prompt_commands():
            yield (
                f"Only the Modelfile has the source's {', '.join(commands)}, so llama.cpp and nybble go without when "
                "they are given the file. After `ollama create`, nybble serves the whole model by that name."
            )
        if unquotable := self._generation.unquotable_commands():
            yield f"The Modelfile lacks the source's {', '.join(unquotable)}, which has quotes that it cannot hold."
        if lost := self._generation.lost_keys + [f"the stop {stop!r}" for stop in self._generation.unquotable_stops()]:
            yield f"Neither the file nor its Modelfile has a place for these of {FILE_NAME}: {', '.join(lost)}."
