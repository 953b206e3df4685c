"""Finds and loads a draft head: in its target's checkpoint, or in one of its own."""

from nybble.errors import UnsupportedError
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.gguf.store import GgufStore
from nybble.models.checkpoint.source import Source
from nybble.models.checkpoint.tensor_files import StoredTensor, open_tensor_file
from nybble.models.checkpoint.views import FLOATS
from nybble.models.config import ModelConfig
from nybble.models.heads.eagle3 import is_eagle3, open_eagle3
from nybble.models.heads.gemma4_assistant import is_gemma4_assistant, open_gemma4_assistant
from nybble.models.heads.head import DraftHead, misfit
from nybble.models.heads.mtp import Mtp, find_mtp
from nybble.models.layers.linear import Linear
from nybble.quant.formats.base import StoredModule, StoredWeight
from nybble.quant.load import Loader
from nybble.quant.online import OnlineWeight, online_methods

OTHER_HEADS = ("eagle", "medusa", "dflash", "dspark", "speculator", "mlp_speculator")  # as their configs name them
# llm-compressor's, AutoRound's, and what people call it. Beside one model.safetensors, no index is read.
MTP_FILES = ("model_mtp.safetensors", "model_extra_tensors.safetensors", "mtp.safetensors")


class HeadLoader(Loader):
    model: DraftHead

    def __init__(
        self, checkpoint: Checkpoint, head: DraftHead, target: Loader, quantization: str | None, threads: int
    ) -> None:
        self.model = head
        # Most quantizers pass over the MTP layer, which with experts is gigabytes. Rounding it changes no answer.
        self._rounds_the_rest = isinstance(head, Mtp) and bool(target.reader.format) and not quantization
        Loader.__init__(self, checkpoint, head.config, target.model.backend, quantization, threads)

    @property
    def is_tied(self) -> bool:
        return False

    def _build(self, config: ModelConfig) -> DraftHead:
        return self.model

    def _choose_methods(self) -> dict[Linear, str | None]:
        return online_methods(self.model, "int8" if self._rounds_the_rest else self.quantization)

    def _open(self, module: StoredModule, method: str | None) -> StoredWeight | OnlineWeight:
        if self._rounds_the_rest and (stored := self.reader.open(module)).spec.kind != "dense":
            return stored
        return super()._open(module, method)

    def _claim_embedding_and_head(self) -> None:
        for linear in filter(None, (self.model.model.embed_tokens, self.model.lm_head)):
            self.linears[linear] = self._linear(linear, self.names.matrices(linear))


class MtpFile(Checkpoint):
    """llama.cpp's mtp-NAME.gguf. It has no other layer, and its embedding and LM head are only copies."""

    def __init__(self, source: Source, store: GgufStore) -> None:
        is_quantized = any(tensor.dtype not in FLOATS for tensor in store.tensors.values())
        self.source, self.gguf, self.config, self.adapter, self.runs_adapter = source, store, {}, None, False
        self.quantization_config = {"quant_method": "gguf"} if is_quantized else None
        store.unclaimed.clear()


def open_own_mtp(target: Loader) -> Mtp | None:
    """Among the model's tensors, or in a file beside them, which then counts as one of the model's."""
    model, checkpoint = target.model, target.checkpoint
    if (head := find_mtp(model, checkpoint)) or not model.make_mtp_layers():
        return head
    checkpoint.store.tensors = open_mtp_files(checkpoint.source) | checkpoint.store.tensors
    return find_mtp(model, checkpoint)


def open_mtp_files(source: Source) -> dict[str, StoredTensor]:
    file_names = filter(source.listing().__contains__, reversed(MTP_FILES))  # so that the first counts
    return {name: tensor for file_name in file_names for name, tensor in open_tensor_file(source, file_name).items()}


def open_draft_checkpoint(source: Source) -> Checkpoint:
    if source.gguf_name:
        names = (store := GgufStore(source)).tensors
        if any(".nextn." in name for name in names) and not any(name.startswith("blk.0.") for name in names):
            return MtpFile(source, store)
    return Checkpoint(source)


def open_head(checkpoint: Checkpoint, target: Loader) -> DraftHead | None:
    """None if the checkpoint is a whole model."""
    stored = checkpoint.config
    if isinstance(checkpoint, MtpFile):
        if head := find_mtp(target.model, checkpoint):
            return head
        raise misfit(checkpoint.source.name, "it has no MTP layer that follows this model's layers")
    if is_eagle3(stored):
        return open_eagle3(checkpoint, target.model, _stored_embedding(target))
    if is_gemma4_assistant(stored):
        return open_gemma4_assistant(checkpoint, target.model)
    stated = str(stored.get("speculators_model_type") or stored.get("architectures") or stored.get("model_type"))
    if "speculators_model_type" in stored or any(kind in stated.lower() for kind in OTHER_HEADS):
        raise UnsupportedError(
            f"{checkpoint.source.name} is a kind of draft head that nybble does not run ({stated:.80}). "
            "Use an EAGLE-3 head, --speculative-model mtp, or --speculative-model ngram."
        )
    return None


def _stored_embedding(target: Loader) -> StoredTensor | None:
    store, name = target.checkpoint.store, f"{target.names[target.model.model.embed_tokens]}.weight"
    return store[name] if name in store and store[name].dtype in FLOATS else None
