"""From a checkpoint and the options to a checked, empty pooling model, and the memory that it will take."""

import warnings

from nybble.engine.limits import CacheGroup, Limits
from nybble.engine.machine import Memory, usable_cores
from nybble.engine.model_files import open_tokenizer
from nybble.engine.neighbours import PROCESS_BYTES, Neighbour
from nybble.engine.options import EngineOptions
from nybble.engine.sizing import MemoryPlan, activation_bytes, check_fit, device_memory
from nybble.engine.startup import NGRAM, backend_for, cache_specs, is_for_pooling, online_quantization, open_checkpoint
from nybble.errors import NybbleError, OptionError
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.layers.encoder import Encoder
from nybble.models.pooling.backbone import backbone_config, is_encoder
from nybble.models.pooling.config import read_pooling_config
from nybble.models.tokenization.tokenizer import Tokenizer
from nybble.quant.load_pooling import PoolingLoader

DEFAULT_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
DEFAULT_STEP_TOKENS_WITH_CACHE = {"cpu": 512, "cuda": 2048}  # where each layer keeps keys and values of its own
DEFAULT_NUM_TEXTS, DEFAULT_NUM_RECURRENT_TEXTS = 256, 8  # in a step. A recurrent state is large
EXPECTED_TOKENS = 8192  # in the longest text that a chat model leaves room for


class PendingPoolingModel(PoolingLoader):
    """The options that size or type a KV cache do not apply: its keys and values last for one text."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, options: EngineOptions) -> None:
        name = checkpoint.source.name
        if options.speculative_model not in (None, NGRAM, "none"):
            raise OptionError(f"{name} writes no text, so it has no use for --speculative-model. Leave it out.")
        if options.enable_lora or checkpoint.runs_adapter:
            raise OptionError(
                f"{name} makes embeddings or scores, and only a model that writes text runs adapters unmerged. "
                "Serve the adapter's own folder, with an unquantized base: it is then merged."
            )
        if options.cpu_offload_gb:
            warnings.warn(f"--cpu-offload-gb is for models that write text, so {name} stays whole.", stacklevel=2)
        pooling = read_pooling_config(checkpoint.source, checkpoint.config, options.convert, options.pooler_config)
        config = backbone_config(checkpoint.config, name)
        quantization = online_quantization(checkpoint, options.quantization)
        # An encoder's time goes to its GEMMs, and pooling averages their errors out. See benchmarks/embedding.py.
        is_coarse = quantization == "int8" and pooling.task == "embed" and is_encoder(checkpoint.config)
        backend = backend_for(config, options, is_coarse)
        super().__init__(
            checkpoint, config, pooling, tokenizer, backend, quantization, options.threads or usable_cores()
        )
        if (pooling.dimensions or 0) > self.output_size:
            raise OptionError(f"{name} has {self.output_size} dimensions, and cannot give {pooling.dimensions}.")
        # With whole texts in a step, a layer's keys and values are needless once it has attended.
        self.layers_share_cache = self.is_two_way and len(self.model.attention_specs) == config.num_layers
        self.cache_dtype = str(backend.dtype).removeprefix("torch.")
        if self.cache_dtype == "float32" and not self.is_two_way and options.dtype != "float32":
            self.cache_dtype = "float32" if options.kv_cache_dtype == "float32" else "float16"
        self.cache_specs = cache_specs(self.model, self.cache_dtype)
        kept = set(self.cache_specs) if self.layers_share_cache else self.cache_specs
        self.bytes_per_token = sum(spec.bytes_per_token for spec in kept)
        self.context_length = self.model.max_tokens if isinstance(self.model, Encoder) else config.rope.context_length
        self._set_limits(options)

    @property
    def step_bytes(self) -> int:
        return activation_bytes(self.model, self.largest_step)

    @property
    def cache_bytes(self) -> int:
        """Without the KV cache that a text longer than a step has while it runs."""
        limits, state_bytes = self.limits, sum(spec.num_bytes for spec in self.model.state_specs)
        return limits.num_blocks * limits.block_size * self.bytes_per_token + limits.num_states * state_bytes

    def plan_memory(self, memory: Memory) -> MemoryPlan:
        limits, weight_bytes, cache_bytes = self.limits, self.footprint.num_bytes, self.cache_bytes
        check_fit(weight_bytes, self.step_bytes + cache_bytes, memory)
        return MemoryPlan(limits, weight_bytes, self.step_bytes, cache_bytes, 0, limits.max_model_len)

    def _set_limits(self, options: EngineOptions) -> None:
        model, longest = self.model, self.context_length
        model.config.check_context(options.max_model_len or longest, longest)
        max_model_len = options.max_model_len or min(self.pooling.max_length or longest, longest)
        defaults = DEFAULT_STEP_TOKENS if self.layers_share_cache else DEFAULT_STEP_TOKENS_WITH_CACHE
        num_tokens = options.max_num_batched_tokens or defaults[model.backend.device.type]
        num_texts = options.max_num_seqs or (DEFAULT_NUM_RECURRENT_TEXTS if model.state_specs else DEFAULT_NUM_TEXTS)
        self.largest_step = max(num_tokens, max_model_len) if self.is_two_way else num_tokens
        self.limits = Limits(
            vocab_size=model.config.vocab_size,
            max_model_len=max_model_len,
            max_num_seqs=num_texts,
            max_num_batched_tokens=num_tokens,
            block_size=options.block_size,
            groups=(CacheGroup(None, -(-self.largest_step // options.block_size)),),
            num_states=num_texts + 2 if model.state_specs else 0,
        )


def expected_neighbour(model: str, options: EngineOptions) -> Neighbour | None:
    """What a pooling model will take once it is loaded. None for any other, and for one that will not load."""
    try:
        checkpoint = open_checkpoint(model, options, download_weights=False)
        if not is_for_pooling(checkpoint, options):
            return None
        pending = PendingPoolingModel(checkpoint, open_tokenizer(model, checkpoint.source, options, None), options)
        plan = pending.plan_memory(device_memory(pending.model.backend.device))
    except NybbleError:  # the first request for it gets the reason
        return None
    long_text = 0 if pending.is_two_way else min(plan.limits.max_model_len, EXPECTED_TOKENS) * pending.bytes_per_token
    num_bytes = PROCESS_BYTES + plan.device_bytes + long_text
    return Neighbour(num_bytes, num_bytes, generates=False, is_loaded=False)
