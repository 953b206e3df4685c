"""An mmproj file, which is the vision tower of a GGUF model: its config and its processor's, from its metadata.

What llama.cpp's converter leaves out is taken from the published models, as llama.cpp takes it.
"""

from collections.abc import Callable, Mapping
from typing import Any

from nybble.errors import CheckpointError
from nybble.models.checkpoint.gguf.header import Header
from nybble.models.checkpoint.gguf.store import GgufStore
from nybble.models.checkpoint.source import GgufFileSource, Source
from nybble.models.config import MAX_LAYERS, ModelConfig
from nybble.user_folders import expand_user

Config = dict[str, Any]
MAX_WIDTH = 2**16
MAX_QWEN_TOKENS = 4096  # for one image, as in llama.cpp. The file has no limit of its own
# By projector type: the keys of config.json that name a token, and its text in the published models.
QWEN_TOKENS = {"image": "<|image_pad|>", "vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
GEMMA4_TOKENS = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}
TOKENS = {
    "idefics3": {"image": "<image>"},
    **dict.fromkeys(("qwen2vl_merger", "qwen2.5vl_merger", "qwen3vl_merger"), QWEN_TOKENS),
    "gemma3": {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
    **dict.fromkeys(("gemma4v", "gemma4uv"), GEMMA4_TOKENS),
    "pixtral": {"image": "[IMG]"},
    "mlp": {"image": "<image>"},
}
# Where a vocabulary lacks the token. It only holds a place, so any special one will do.
STAND_INS = ("<unk>", "<pad>", "<|reserved_special_token_0|>")


def open_mmproj(source: Source, given: str | None) -> "Mmproj | None":
    """`given` is --mmproj. None for a model that has no such file."""
    if given and (path := expand_user(given)).is_file():
        return Mmproj(GgufFileSource(path), source.gguf)
    found = source.mmproj(given)
    if given and not found:
        raise CheckpointError(f"There is no file {given}.")
    return Mmproj(found, source.gguf) if found else None


class Mmproj:
    def __init__(self, source: Source, model: Header) -> None:
        self.source, self.store = source, GgufStore(source, is_mmproj=True)
        self.header = header = self.store.header
        if header.get("general.architecture", str) != "clip" or not header.get("clip.has_vision_encoder", bool):
            raise CheckpointError(f"{header.origin} is no mmproj file with a vision tower.")
        self.kind = header.get("clip.vision.projector_type", str) or header.get("clip.projector_type", str, "mlp")
        if self.kind not in TOKENS:
            raise CheckpointError(
                f"{header.origin} has the projector type {self.kind!r:.60}. nybble runs {', '.join(TOKENS)}."
            )
        if any(header.get_list("clip.vision.image_grid_pinpoints", int) or ()):
            raise CheckpointError(f"{header.origin} is LLaVA 1.6's, which cuts images into tiles. nybble runs 1.5.")
        self._padding_id = model.get("tokenizer.ggml.padding_token_id", int, 0)
        prefix = f"{model.get('general.architecture', str)}.rope"
        self.rope_sections = model.get_list(f"{prefix}.dimension_sections", int)
        self.rope_sections = self.rope_sections or model.get_list(f"{prefix}.mrope_section", int)
        if TOKENS[self.kind] is QWEN_TOKENS and not self.rope_sections:
            raise CheckpointError(f"{header.origin} is for a Qwen model that sees, and {model.origin} is none.")

    def config(self, text: ModelConfig, vocabulary: Mapping[str, int]) -> Config:
        """As config.json would be. Of the language model it has only what a projector reads."""
        width = self._size("projection_dim", 0)
        if self.kind != "mlp" and width not in (0, text.hidden_size):  # old files of LLaVA's give CLIP's own
            raise CheckpointError(
                f"{self.header.origin} is another model's: it makes embeddings of {width} values, "
                f"and this one takes {text.hidden_size}."
            )
        stand_in = next((vocabulary[token] for token in STAND_INS if token in vocabulary), text.vocab_size)
        tokens = {f"{key}_token_id": vocabulary.get(token, stand_in) for key, token in TOKENS[self.kind].items()}
        text_config: Config = {"hidden_size": text.hidden_size, "rms_norm_eps": text.norm_eps}
        text_config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
        # Of Gemma 4, the small models have inputs for each layer, and only the others attend both ways.
        if self.kind.startswith("gemma4"):
            is_small = getattr(text.hf, "hidden_size_per_layer_input", 0)
            text_config["use_bidirectional_attention"] = None if is_small else "vision"
            text_config["pad_token_id"] = self._padding_id
        readers: dict[str, Callable[[int], Config]] = {
            "idefics3": self._idefics3,
            "qwen2vl_merger": self._qwen2,
            "qwen2.5vl_merger": self._qwen2_5,
            "qwen3vl_merger": self._qwen3,
            "gemma3": self._gemma3,
            "gemma4v": self._gemma4,
            "gemma4uv": self._gemma4_unified,
            "pixtral": self._pixtral,
            "mlp": self._llava,
        }
        return {**readers[self.kind](text.hidden_size), **tokens, "text_config": text_config}

    def processor_settings(self) -> Config:
        side, patch_size = self._size("image_size"), self._size("patch_size")
        settings: Config = {
            key: self.header.get_list(f"clip.vision.{key}", float) for key in ("image_mean", "image_std")
        }
        if self.kind == "idefics3":  # the first files do not say how large an image is before it is cut
            whole = self._size("preproc_image_size", side)
            return settings | {"size": {"longest_edge": whole}, "max_image_size": {"longest_edge": side}}
        if TOKENS[self.kind] is QWEN_TOKENS:
            merge_size = self._size("spatial_merge_size", 2)
            token_pixels = (patch_size * merge_size) ** 2
            least = self._size("image_min_pixels", token_pixels * (64 if self.kind == "qwen3vl_merger" else 4), 2**30)
            most = self._size("image_max_pixels", token_pixels * MAX_QWEN_TOKENS, 2**30)
            return settings | {
                "patch_size": patch_size,
                "merge_size": merge_size,
                "min_pixels": least,
                "max_pixels": most,
            }
        sizes = {
            "gemma3": {"size": {"height": side, "width": side}},
            "pixtral": {"size": {"longest_edge": side}},
            "mlp": {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}},
        }
        return settings | sizes.get(self.kind, {"patch_size": patch_size})

    def _size(self, key: str, default: int | None = None, limit: int = MAX_WIDTH) -> int:
        value = self.header.get(f"clip.vision.{key}", int) or default
        if value is None or not 0 <= value <= limit:
            raise self.header.invalid(f"clip.vision.{key}", f"must be from 1 to {limit}")
        return value

    def _has(self, name: str) -> bool:
        return name in self.store.tensors

    def _mlp_width(self) -> int:
        """The metadata of some files gives another size for it."""
        return max(self.store.shape_of("v.blk.0.ffn_up.weight"))

    def _eps(self, default: float) -> float:
        return self.header.get("clip.vision.attention.layer_norm_epsilon", float, default)

    def _activation(self, gelu: str, default: str) -> str:
        if self.header.get("clip.use_silu", bool):
            return "silu"
        return gelu if self.header.get("clip.use_gelu", bool) else default

    def _vit(self) -> Config:
        return {
            "hidden_size": self._size("embedding_length"),
            "intermediate_size": self._mlp_width(),
            "num_hidden_layers": self._size("block_count", limit=MAX_LAYERS),
            "num_attention_heads": self._size("attention.head_count"),
            "patch_size": self._size("patch_size"),
        }

    def _siglip(self) -> Config:
        return self._vit() | {"image_size": self._size("image_size"), "layer_norm_eps": self._eps(1e-6)}

    def _idefics3(self, _: int) -> Config:
        scale_factor = self._size("projector.scale_factor")
        return {"model_type": "idefics3", "vision_config": self._siglip(), "scale_factor": scale_factor}

    def _gemma3(self, _: int) -> Config:
        per_side = self._size("image_size") // self._size("patch_size") // self._size("projector.scale_factor", 4)
        vision = self._siglip() | {"vision_use_head": False}
        return {"model_type": "gemma3", "vision_config": vision, "mm_tokens_per_image": per_side**2}

    def _llava(self, _: int) -> Config:
        """The file ends with the layer that the projector reads."""
        vision = self._siglip() | {
            "model_type": "clip_vision_model",
            "hidden_act": self._activation("gelu", "quick_gelu"),
        }
        return {"model_type": "llava", "vision_config": vision, "vision_feature_layer": -1}

    def _pixtral(self, _: int) -> Config:
        vision = self._vit() | {"model_type": "pixtral", "image_size": self._size("image_size")}
        vision["hidden_act"] = self._activation("gelu", "silu")
        config = {
            "vision_config": vision,
            "vision_feature_layer": -1,
            "multimodal_projector_bias": self._has("mm.1.bias"),
        }
        if self._has("mm.patch_merger.weight"):
            return config | {"model_type": "mistral3", "spatial_merge_size": self._size("spatial_merge_size", 2)}
        return config | {"model_type": "llava", "vision_feature_select_strategy": "full"}

    def _qwen(self, **others: Any) -> Config:
        return others | {
            "depth": self._size("block_count", limit=MAX_LAYERS),
            "num_heads": self._size("attention.head_count"),
            "patch_size": self._size("patch_size"),
            "spatial_merge_size": self._size("spatial_merge_size", 2),
        }

    def _qwen2(self, text_width: int) -> Config:
        width = self._size("embedding_length")
        vision = self._qwen(embed_dim=width, hidden_size=text_width, mlp_ratio=self._mlp_width() // width)
        return {"model_type": "qwen2_vl", "vision_config": vision}

    def _qwen2_5(self, text_width: int) -> Config:
        width, period = self._size("embedding_length"), self._size("n_wa_pattern")
        vision = self._qwen(hidden_size=width, intermediate_size=self._mlp_width(), out_hidden_size=text_width)
        vision["window_size"] = self._size("window_size", 112)
        vision["fullatt_block_indexes"] = list(range(period - 1, vision["depth"], period))
        return {"model_type": "qwen2_5_vl", "vision_config": vision}

    def _qwen3(self, text_width: int) -> Config:
        """Qwen3.5 has the same tower."""
        width = self._size("embedding_length")
        vision = self._qwen(hidden_size=width, intermediate_size=self._mlp_width(), out_hidden_size=text_width)
        vision["num_position_embeddings"] = self.store.shape_of("v.position_embd.weight")[0]
        layers = range(vision["depth"])
        vision["deepstack_visual_indexes"] = [layer for layer in layers if self._has(f"v.deepstack.{layer}.fc1.weight")]
        return {"model_type": "qwen3_vl", "vision_config": vision}

    def _gemma4(self, _: int) -> Config:
        vision = self._vit()
        vision |= {
            "num_key_value_heads": vision["num_attention_heads"],
            "head_dim": self.store.shape_of("v.blk.0.attn_q_norm.weight")[0],
            "rms_norm_eps": self._eps(1e-6),
            "position_embedding_size": self.store.shape_of("v.position_embd.weight")[1],
            "use_clipped_linears": self._has("v.blk.0.attn_q.input_max"),
            "standardize": self._has("v.std_bias"),
        }
        return {"model_type": "gemma4", "vision_config": vision}

    def _gemma4_unified(self, _: int) -> Config:
        width = self._size("embedding_length")
        vision = {
            "patch_size": self._size("patch_size"),
            "mm_embed_dim": width,
            "output_proj_dims": width,
            "mm_posemb_size": self.store.shape_of("v.position_embd.weight")[1],
            "rms_norm_eps": self._eps(1e-6),
        }
        return {"model_type": "gemma4_unified", "vision_config": vision}
