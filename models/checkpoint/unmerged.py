"""An adapter's tensors, read for running beside the weights. Only sums of the form B A x can run that way."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from nybble.errors import CheckpointError
from nybble.models.checkpoint.adapter import FIRST_FACTOR, TRAINED_TOKENS, Adapter, common_name, is_table
from nybble.models.checkpoint.adapter_source import base_name
from nybble.models.checkpoint.file_names import ADAPTER_CONFIG
from nybble.models.checkpoint.tensor_files import StoredTensor
from nybble.models.checkpoint.views import FLOATS

MERGE_INSTEAD = (
    "Give the adapter itself as the model, which merges it into an unquantized base: "
    "`nybble serve ADAPTER --quantization int4`."
)


class Factors(NamedTuple):
    """A matrix W becomes W + scale * up @ down."""

    down: Tensor  # [rank, inputs]: A
    up: Tensor  # [outputs, rank]: B
    scale: float


@dataclass
class UnmergedAdapter:
    """Modules go by their `common_name`."""

    name: str
    base_name: str | None = None
    keeps_tying: bool = False  # a tied head changes with the embedding
    factors: dict[str, Factors] = field(default_factory=dict)
    # peft saves an embedding or a head whole beside its factors, whether or not it has changed.
    tables: dict[str, StoredTensor] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        return max((len(factors.down) for factors in self.factors.values()), default=0)

    def cannot_run(self, what: str) -> CheckpointError:
        return CheckpointError(f"The adapter {self.name} {what}, which cannot run unmerged. {MERGE_INSTEAD}")

    def misfit(self, how: str) -> CheckpointError:
        return CheckpointError(f"In the adapter {self.name}, {how}. Use it with the model that it was trained on.")

    def add(self, module: str, down: StoredTensor, up: StoredTensor, scale: float) -> None:
        factors = Factors(self._read(down), self._read(up), scale)
        # A part that training never reached, such as a vision tower under text alone, still has its zeros.
        if scale and factors.down.any() and factors.up.any():
            self.factors[common_name(module)] = factors

    def _read(self, tensor: StoredTensor) -> Tensor:
        if tensor.dtype not in FLOATS or len(tensor.shape) != 2:
            raise self.misfit(f"{tensor.name} is no matrix of floats")
        values = tensor.read()
        if not values.isfinite().all():
            raise CheckpointError(f"{tensor.name} in {self.name} holds NaN or infinity. Use an earlier save of it.")
        return values


def read_unmerged(adapter: Adapter) -> UnmergedAdapter:
    """Whatever of it has not been merged."""
    result = UnmergedAdapter(adapter.source.name, base_name(adapter.source), adapter.keeps_tying)
    if adapter.uses_dora:
        raise result.cannot_run("has use_dora (DoRA)")
    tensors = dict(adapter.tensors)
    with adapter.reading_settings():
        for found in filter(None, map(FIRST_FACTOR.fullmatch, adapter.tensors)):
            _read_pair(adapter, result, tensors, found[1], is_embedding=found[2] == "lora_embedding_A")
        for name, tensor in tensors.items():
            module, _, suffix = name.rpartition(".")
            if name.endswith(TRAINED_TOKENS):
                raise result.cannot_run("has trainable_token_indices")
            if adapter.saves_copy(module):
                raise result.cannot_run(f"replaces {module} (modules_to_save)")
            if suffix == "bias":
                raise result.cannot_run(f"has a trained bias ({name})")
            if ".lora_" in name or not is_table(name):
                raise result.cannot_run(f"has the tensor {name}")
            result.tables[common_name(name).removesuffix(".weight")] = tensor
    return result


def _read_pair(
    adapter: Adapter, result: UnmergedAdapter, tensors: dict[str, StoredTensor], module: str, is_embedding: bool
) -> None:
    if "experts" in module.split("."):
        raise result.cannot_run(f"changes the experts of an MoE ({module})")
    first, second = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
    down, up = tensors.pop(f"{module}.{first}"), tensors.pop(f"{module}.{second}", None)
    if up is None:
        raise result.misfit(f"{module}.{second} is missing")
    is_implied = (adapter.keeps_tying and is_table(f"{module}.weight")) or module.endswith(".gate")
    if not (is_implied or adapter.targets(module)):
        raise result.misfit(f"{module}.{first} is for no matrix that {ADAPTER_CONFIG} targets")
    rank, scale = adapter.rank_and_scale(module)
    if down.shape[:1] != (rank,) or up.shape[1:] != (rank,):
        shapes = f"{list(down.shape)} and {list(up.shape)}"
        raise result.misfit(f"the factors of {module} have the shapes {shapes}, and {ADAPTER_CONFIG} has r = {rank}")
    result.add(module, down, up, scale)
