"""From a GGUF file's metadata to the config that the model had in transformers: the parts that families share."""

import math
from typing import Any

from nybble.models.checkpoint.gguf.metadata import MAX_SMALL_SIZE, Metadata
from nybble.models.config import MAX_SIZE

Config = dict[str, Any]  # as in config.json
MAX_EXPERTS_IN_ALL = 2**17
SIGMOID_GATING = 2
UNTURNED = 1e29  # a factor from here up stops its pair of values from turning


def outline(metadata: Metadata) -> Config:
    """What every model has."""
    store, embedding = metadata.store, "token_embd.weight"
    hidden_size = metadata.size("embedding_length")
    vocab_size = metadata.size("vocab_size", 0) or max(1, math.prod(store.shape_of(embedding)[:-1]))
    store.check_shape(embedding, (vocab_size, hidden_size))
    norm = "post_attention_norm" if metadata.architecture == "olmo2" else "attn_norm"
    store.check_shape(f"blk.{metadata.num_layers - 1}.{norm}.weight", (hidden_size,))  # before layers are built
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_hidden_layers": metadata.num_layers,
        "num_attention_heads": metadata.size("attention.head_count", limit=MAX_SMALL_SIZE),
        "max_position_embeddings": metadata.size("context_length", limit=MAX_SIZE),
        "tie_word_embeddings": "output.weight" not in store.tensors,
        "attention_bias": metadata.has_tensor("attn_output.bias") or metadata.has_tensor("attn_out.bias"),
        "mlp_bias": metadata.has_tensor("ffn_down.bias"),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # the tokenizer has them
    }


def llama_like(metadata: Metadata, partial_rope: bool = False) -> Config:
    """For layers that all have the same sizes. With `partial_rope`, rope may turn only the start of each head."""
    config = outline(metadata)
    num_heads = config["num_attention_heads"]
    head_dim = head_size(metadata, default=config["hidden_size"] // num_heads)
    return config | {
        "intermediate_size": metadata.size("feed_forward_length"),
        "num_key_value_heads": kv_heads(metadata, metadata.sizes("attention.head_count_kv", num_heads)),
        "head_dim": head_dim,
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(metadata, head_dim, partial_rope),
    }


def head_size(metadata: Metadata, default: int | None = None, suffix: str = "") -> int:
    """`suffix` is _swa for the layers that have a window."""
    size = metadata.size(f"attention.key_length{suffix}", default or None, MAX_SMALL_SIZE)
    if size % 2:
        raise metadata.unsupported(f"attention.key_length{suffix}", f"is odd: {size}")
    metadata.expect(f"attention.value_length{suffix}", size)
    return size


def kv_heads(metadata: Metadata, counts: list[int]) -> int:
    """The one count that these layers share."""
    key, num_heads = "attention.head_count_kv", metadata.size("attention.head_count")
    count = metadata.same_size(key, counts) or num_heads
    if num_heads % count:
        raise metadata.invalid(key, f"is {count}, which does not divide the {num_heads} heads")
    return count


def experts(metadata: Metadata) -> tuple[int, int, int]:
    """How many a layer has, how many a token uses, and their size. Call it first: an MoE may state no MLP's size."""
    count = metadata.size("expert_count", limit=min(MAX_SMALL_SIZE, MAX_EXPERTS_IN_ALL // metadata.num_layers))
    top_k = metadata.size("expert_used_count", limit=count)
    stack = next((info for name, info in metadata.store.infos.items() if name.endswith("ffn_down_exps.weight")), None)
    if stack is None:
        raise metadata.store.lacks("blk.0.ffn_down_exps.weight")
    size = metadata.size("expert_feed_forward_length", stack.shape[-1] or None)
    metadata.assume({"feed_forward_length": size})
    return count, top_k, size


def sigmoid_experts(metadata: Metadata, count_key: str = "n_routed_experts", normalizes: bool = False) -> Config:
    """`normalizes` is for a file that does not say."""
    count, top_k, size = experts(metadata)
    metadata.expect("expert_gating_func", SIGMOID_GATING)
    return {
        count_key: count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": size,
        "norm_topk_prob": metadata.flag("expert_weights_norm", normalizes),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
    }


def expert_groups(metadata: Metadata) -> Config:
    count = metadata.size("expert_group_count", 1, MAX_SMALL_SIZE)
    return {"n_group": count, "topk_group": metadata.size("expert_group_used_count", count, count)}


def every_nth_off(metadata: Metadata, key: str, period: int) -> list[bool]:
    """A flag for each layer. The file lists them, or gives the period, or leaves that to the family."""
    flags = metadata.by_layer(key, bool)
    if flags is None:
        period = metadata.size(key, period)
        flags = [(index + 1) % period != 0 for index in range(metadata.num_layers)]
    return flags


def windows(metadata: Metadata, period: int) -> Config:
    """Unless the file says otherwise, every `period`th layer sees everything."""
    window = metadata.size("attention.sliding_window", 0, MAX_SIZE)
    flags = every_nth_off(metadata, "attention.sliding_window_pattern", period)
    kinds = ["sliding_attention" if window and has_window else "full_attention" for has_window in flags]
    return {"layer_types": kinds, "sliding_window": window or 1}


def window_of_all_layers(metadata: Metadata) -> int | None:
    window = metadata.size("attention.sliding_window", 0, MAX_SIZE)
    return window if 0 < window < metadata.size("context_length", limit=MAX_SIZE) else None


def two_ropes(metadata: Metadata, full: Config) -> Config:
    """As in Gemma: the layers that have a window have a base of their own, and no scaling."""
    if full.get("short_factor") != full.get("long_factor"):
        raise metadata.unsupported("rope.scaling.type", "is longrope")
    sliding = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", 10_000.0)}
    return {"full_attention": full, "sliding_attention": sliding}


def rope_parameters(metadata: Metadata, head_dim: int, is_partial: bool = False) -> Config:
    key = "rope.dimension_count"
    width = metadata.size(key, head_dim, limit=head_dim)
    if width % 2 or (width != head_dim and not is_partial):
        raise metadata.unsupported(key, f"is {width}, for heads of {head_dim} values")
    base = metadata.number("rope.freq_base", 10_000.0)
    if base <= 1:
        raise metadata.invalid("rope.freq_base", f"must be above 1, and is {base:g}")
    fraction = {"partial_rotary_factor": _fraction(width, head_dim)} if is_partial else {}
    return {"rope_theta": base, **fraction, **_scaling(metadata, width // 2, is_partial)}


def _scaling(metadata: Metadata, num_pairs: int, is_partial: bool) -> Config:
    kind, factor = metadata.get("rope.scaling.type", str) or "linear", metadata.number("rope.scaling.factor", 1.0)
    magnitude = metadata.number("rope.scaling.attn_factor", 1.0)
    if factor < 1:
        raise metadata.invalid("rope.scaling.factor", f"must be at least 1, and is {factor:g}")
    if kind == "yarn":
        return _yarn(metadata, factor, magnitude)
    if kind not in ("linear", "longrope", "none", "default"):
        raise metadata.unsupported("rope.scaling.type", f"is {kind!r:.60}")
    if kind in ("none", "default"):
        factor = 1.0
    short, long = (metadata.factors(f"rope_factors_{length}.weight", num_pairs) for length in ("short", "long"))
    if short or long or kind == "longrope":
        if not short or not long:
            raise metadata.store.lacks("rope_factors_long.weight" if short else "rope_factors_short.weight")
        return _by_factors(metadata, short, long, factor, magnitude)
    fixed = metadata.factors("rope_freqs.weight", num_pairs) or [1.0] * num_pairs
    num_ones = fixed.count(1.0)
    if magnitude == 1 and num_ones == num_pairs:
        return {"rope_type": "linear", "factor": factor} if factor != 1 else {"rope_type": "default"}
    if magnitude == 1 and num_ones and not is_partial and min(fixed[num_ones:]) >= UNTURNED:
        fraction = _fraction(num_ones, num_pairs)
        scaling = {"factor": factor} if factor != 1 else {}  # transformers applies it, and yet warns of the key
        return {"rope_type": "proportional", "partial_rotary_factor": fraction, **scaling}
    return _by_factors(metadata, fixed, fixed, factor, magnitude)


def _by_factors(metadata: Metadata, short: list[float], long: list[float], factor: float, magnitude: float) -> Config:
    """longrope divides each frequency by a number of its own, so it also stands for any scaling that is fixed."""
    length = original_length(metadata)
    return {
        "rope_type": "longrope",
        "short_factor": [factor * divisor for divisor in short],
        "long_factor": [factor * divisor for divisor in long],
        "attention_factor": magnitude,
        "original_max_position_embeddings": length,
        "factor": max(1.0, metadata.size("context_length", limit=MAX_SIZE) / length),
    }


def _yarn(metadata: Metadata, factor: float, magnitude: float) -> Config:
    def growth(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(factor)

    if (blend := metadata.number("rope.scaling.yarn_ext_factor", 1.0)) != 1:
        raise metadata.unsupported("rope.scaling.yarn_ext_factor", f"is {blend:g}")
    length = original_length(metadata)
    if length * factor > MAX_SIZE:
        raise metadata.invalid("rope.scaling.factor", f"is {factor:g}, which makes a context above {MAX_SIZE:,}")
    rate = metadata.number("rope.scaling.yarn_log_multiplier", 0)
    usual = growth(metadata.number("rope.scaling.mscale", 1.0)) / growth(rate) if rate else growth(1)
    stated = metadata.number("rope.scaling.yarn_attn_factor", usual)
    # The converter also puts `attn_factor` here: the inverse of the usual one. transformers and llama.cpp ignore that.
    is_inverse = math.isclose(stated * usual, 1, rel_tol=1e-5)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": length,
        "attention_factor": magnitude * (usual if is_inverse else stated),
        "beta_fast": metadata.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": metadata.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": metadata.flag("rope.scaling.yarn_truncate", True),
    }


def original_length(metadata: Metadata) -> int:
    whole = metadata.size("context_length", limit=MAX_SIZE)
    return metadata.size("rope.scaling.original_context_length", whole, MAX_SIZE)


def _fraction(part: int, whole: int) -> float:
    """transformers multiplies it back and rounds down."""
    fraction = part / whole
    return fraction if fraction * whole >= part else math.nextafter(fraction, 1)
