"""What a GGUF file says of embeddings and scores, and what the files of encoders share."""

import math

from nybble.models.checkpoint.gguf.config import Config
from nybble.models.checkpoint.gguf.metadata import MAX_SMALL_SIZE, Metadata
from nybble.models.config import MAX_SIZE
from nybble.models.pooling.config import GGUF_POOLING, GGUF_POOLING_TYPES

CLASSIFIER, CLASSIFIER_OUTPUT = "cls", "cls.output"
ENCODER_TENSOR_NAMES = {
    "model.embed_positions": "position_embd",
    "model.embed_token_types": "token_types",
    "model.norm": "token_embd_norm",
    "attention_norm": "attn_output_norm",
    "mlp_norm": "layer_output_norm",
}


def pooling_settings(metadata: Metadata, is_encoder: bool) -> Config:
    """Empty for a model that writes text. The converter gives an encoder that reranks a head, and no pooling type."""
    stated, tensors = metadata.get("pooling_type", int), metadata.store.tensors
    if stated and stated not in GGUF_POOLING_TYPES:
        raise metadata.unsupported("pooling_type", f"is {stated}")
    has_head = any(f"{name}.weight" in tensors for name in (CLASSIFIER, CLASSIFIER_OUTPUT))
    pooling = "rank" if has_head and is_encoder else GGUF_POOLING_TYPES.get(stated or 0)
    labels = metadata.labels("classifier.output_labels")
    if pooling == "rank" and not is_encoder and labels != ["yes", "no"]:
        raise metadata.unsupported("classifier.output_labels", f"is {labels!r:.60}, and not yes and no")
    num_labels = {"num_labels": len(labels) or 1} if pooling == "rank" else {}
    return {GGUF_POOLING: pooling, **num_labels} if pooling else {}


def encoder_outline(metadata: Metadata) -> Config:
    store, hidden_size = metadata.store, metadata.size("embedding_length")
    num_heads = metadata.size("attention.head_count", limit=MAX_SMALL_SIZE)
    if metadata.flag("attention.causal", False):
        raise metadata.unsupported("attention.causal", "is true")
    store.check_shape(f"blk.{metadata.num_layers - 1}.layer_output_norm.weight", (hidden_size,))
    metadata.expect("attention.head_count_kv", num_heads)
    for key in ("attention.key_length", "attention.value_length"):
        metadata.expect(key, hidden_size // num_heads)
    has_token_types = "token_types.weight" in store.tensors
    return {
        "vocab_size": metadata.size("vocab_size", 0) or math.prod(store.shape_of("token_embd.weight")[:-1]),
        "type_vocab_size": math.prod(store.shape_of("token_types.weight")[:-1]) if has_token_types else 0,
        "hidden_size": hidden_size,
        "intermediate_size": metadata.size("feed_forward_length"),
        "num_hidden_layers": metadata.num_layers,
        "num_attention_heads": num_heads,
        "max_position_embeddings": metadata.size("context_length", limit=MAX_SIZE),
        "layer_norm_eps": metadata.number("attention.layer_norm_epsilon"),
    }
