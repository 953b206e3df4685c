"""AutoRound's own format: another format's tensors, chosen by `packing_format`, with settings per module."""

from nybble.models.checkpoint.checkpoint import Settings, lowercase
from nybble.quant.formats.awq import open_gemm
from nybble.quant.formats.base import StoredModule, StoredWeight, autoround_tool, unsupported
from nybble.quant.formats.fp4 import open_fp4
from nybble.quant.formats.fp8 import open_fp8
from nybble.quant.formats.gptq import GptqTensors, first_rule

# What follows "auto_round:". Early versions named a kernel there.
EXACT_ZEROS = ("", "gptqmodel", "exllamav2", "tritonv2")
ZEROS_MINUS_ONE = ("auto_gptq", "gptq", "auto")
AWQ = ("auto_awq", "awq")
FLOAT_CODES = ("llm_compressor", "fp8", "fp8_static")


class AutoRound:
    def __init__(self, settings: Settings) -> None:
        packing = lowercase(settings, "packing_format", "backend", default="auto_round:auto_gptq")
        self._packing = packing.removeprefix("auto_round").lstrip(":").partition(":")[0]
        if self._packing not in (*EXACT_ZEROS, *ZEROS_MINUS_ONE, *AWQ, *FLOAT_CODES):
            raise unsupported(f"AutoRound's packing {packing}")
        self.name, self.tool = f"AutoRound ({packing})", autoround_tool(settings) or "AutoRound"
        self._gptq = GptqTensors("field minus one" if self._packing in ZEROS_MINUS_ONE else "exact")
        self._settings = settings

    def open(self, module: StoredModule) -> StoredWeight | None:
        rules = self._settings.get("extra_config") or {}
        settings = {
            **self._settings,
            **(rules.get(module.stored_name) or first_rule(rules.items(), module.stored_name)),
        }
        group_size = settings.get("group_size")
        if not module.has("qweight", "qzeros", "scales"):
            block = group_size if isinstance(group_size, list) else (1, group_size)
            return open_fp4(module) or open_fp8(module, block, eight_bit_inputs=settings.get("act_bits") == 8)
        return open_gemm(module, group_size) if self._packing in AWQ else self._gptq.open(module, settings)
