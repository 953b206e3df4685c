"""What differs between the models that can see. The server's own process uses these too, so this imports no torch.

transformers' image processors do all the work on pixels. Its whole processors also need torchvision, for video, and
so the tokens around an image are spelled out here.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from nybble.errors import CheckpointError

# Gives a token's text, by the tokenizer's name for it or else by its id. It is empty if the tokenizer lacks it.
Spell = Callable[[str, int | None], str]


class Layout(NamedTuple):
    """One image in a prompt. Each placeholder in `text` stands for a run of tokens that take the tower's output."""

    text: str
    run_lengths: list[int]
    grid: tuple[int, int] | None = None  # its rows and columns, where positions have three parts


class LargestImage(NamedTuple):
    num_tokens: int
    num_patches: int
    longest_run: int
    num_masked: int = 0  # values in the attention mask that the tower builds


class VisionFamily:
    """LLaVA: a CLIP or SigLIP tower, and one run of a fixed length. The others are told by how they differ."""

    processor: ClassVar[str | None] = None  # transformers' class, if not the one that the checkpoint names
    modules: ClassVar[tuple[str, ...]] = ("vision_tower", "multi_modal_projector")
    inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)  # those of the processor's outputs that the tower reads
    renamed: ClassVar[Mapping[str, str]] = {}  # the start of a stored tensor's name, and that of its module's
    keeps_hidden_states: ClassVar = True  # of every layer of the tower, to choose from
    keeps_placeholder: ClassVar = False  # it opens the run, and is no part of it
    rope_sections: ClassVar[Literal["in turn", "interleaved"] | None] = None
    default_sections: ClassVar[tuple[int, ...]] = ()

    def __init__(self, config: Any, spell: Spell) -> None:
        """`config` is transformers', of the whole model."""
        self.placeholder = spell("image_token", config.image_token_id)  # what the chat template writes
        self.written = f"{self.placeholder}\n"  # in place of a template that writes no images
        self.two_way_layers: Literal["all", "windowed"] | None = None
        self.padding_id: int | None = None  # under which Gemma 4 looks up an image's inputs for each layer
        self.patch_size: int = config.vision_config.patch_size
        self.image_size: int = getattr(config.vision_config, "image_size", 0)
        self.run_length = (self.image_size // self.patch_size) ** 2
        self.read(config, spell)

    def read(self, config: Any, spell: Spell) -> None:
        has_class_token = config.vision_config.model_type == "clip_vision_model"
        self.run_length += has_class_token - (config.vision_feature_select_strategy == "default")

    def processor_settings(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored

    def with_max_tokens(self, settings: dict[str, Any], max_tokens: int) -> dict[str, Any] | None:
        """Settings that scale images down to so many tokens, if the family has any."""
        return None

    def fits(self, processor: Any, outputs: Mapping[str, Any]) -> bool:
        """Whether the tower can take what the processor made of an image. One that it cannot would end the engine."""
        return outputs["pixel_values"].shape[-2:] == (self.image_size, self.image_size)

    def largest_image(self, processor: Any) -> LargestImage:
        return LargestImage(self.run_length, self.run_length + 1, self.run_length)

    def lay_out(self, outputs: Mapping[str, Any]) -> Layout:
        return Layout(self.placeholder, [self.run_length])


class Idefics3(VisionFamily):
    """Also SmolVLM. An image is cut into tiles, and a small copy of the whole follows them."""

    processor = "Idefics3ImageProcessor"
    modules = ("vision_model", "connector")
    inputs = ("pixel_values", "pixel_attention_mask")
    keeps_hidden_states = False

    def read(self, config: Any, spell: Spell) -> None:
        self.written = self.placeholder
        self.scale_factor: int = config.scale_factor
        self.token_size = self.patch_size * self.scale_factor

    def processor_settings(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored | {"return_row_col_info": True, "do_pad": True}  # tiles need no padding, but it makes the mask

    def fits(self, processor: Any, outputs: Mapping[str, Any]) -> bool:
        """A side may end in a part of a patch, as SmolVLM 2B's does. The tower drops a tile that is all zeros."""
        side, tiles = processor.max_image_size["longest_edge"], outputs["pixel_values"][0]
        is_whole = tiles.shape[-2:] == (side, side) and (side // self.patch_size) % self.scale_factor == 0
        return is_whole and all(tile.any() for tile in tiles)

    def largest_image(self, processor: Any) -> LargestImage:
        side = processor.max_image_size["longest_edge"]
        per_side = math.ceil(processor.size["longest_edge"] / side)
        num_tiles = 1 + (per_side**2 if processor.do_image_splitting and per_side > 1 else 0)
        num_tokens, num_patches = (side // self.token_size) ** 2, (side // self.patch_size) ** 2
        return LargestImage(num_tiles * num_tokens, num_tiles * num_patches, num_tokens, num_tiles * num_patches**2)

    def lay_out(self, outputs: Mapping[str, Any]) -> Layout:
        num_rows, num_columns = int(outputs["rows"][0][0]), int(outputs["cols"][0][0])
        text, edge = "", "<fake_token_around_image>"
        for row in range(1, num_rows + 1):
            tiles = [f"{edge}<row_{row}_col_{column}>{self.placeholder}" for column in range(1, num_columns + 1)]
            text += "".join(tiles) + ("\n\n" if row == num_rows else "\n")
        text += f"{edge}<global-img>{self.placeholder}{edge}"
        run_length = (outputs["pixel_values"].shape[-1] // self.token_size) ** 2
        return Layout(text, [run_length] * (num_rows * num_columns + 1))


class Qwen2VL(VisionFamily):
    """Also Qwen2.5-VL. An image keeps its size, and each token's position has a time, a row and a column."""

    processor = "Qwen2VLImageProcessor"
    modules = ("visual",)
    inputs = ("pixel_values", "image_grid_thw")
    keeps_hidden_states = False
    rope_sections: ClassVar[Literal["in turn", "interleaved"]] = "in turn"
    default_sections: ClassVar[tuple[int, ...]] = (16, 24, 24)

    def read(self, config: Any, spell: Spell) -> None:
        opening = spell("vision_start_token", config.vision_start_token_id)
        self.written = opening + self.placeholder + spell("vision_end_token", config.vision_end_token_id)
        self.merge_size: int = config.vision_config.spatial_merge_size
        self.num_frames: int = config.vision_config.temporal_patch_size

    def with_max_tokens(self, settings: dict[str, Any], max_tokens: int) -> dict[str, Any]:
        return settings | {"max_pixels": max_tokens * (self.patch_size * self.merge_size) ** 2}

    def fits(self, processor: Any, outputs: Mapping[str, Any]) -> bool:
        sizes = processor.patch_size, processor.merge_size, processor.temporal_patch_size
        return sizes == (self.patch_size, self.merge_size, self.num_frames)

    def largest_image(self, processor: Any) -> LargestImage:
        num_patches = max(processor.size["longest_edge"] // self.patch_size**2, self.merge_size**2)
        num_tokens = num_patches // self.merge_size**2
        return LargestImage(num_tokens, num_patches, num_tokens)

    def lay_out(self, outputs: Mapping[str, Any]) -> Layout:
        num_rows, num_columns = (int(size) // self.merge_size for size in outputs["image_grid_thw"][0][1:])
        return Layout(self.placeholder, [num_rows * num_columns], (num_rows, num_columns))


class Qwen3VL(Qwen2VL):
    rope_sections = "interleaved"
    default_sections = (24, 20, 20)


class Qwen35(Qwen3VL):
    default_sections = (11, 11, 10)


class Gemma3(VisionFamily):
    processor = "Gemma3ImageProcessor"
    keeps_hidden_states = False
    keeps_placeholder = True

    def read(self, config: Any, spell: Spell) -> None:
        self.written = self.placeholder = spell("boi_token", config.boi_token_id)
        self.closing = spell("eoi_token", config.eoi_token_id)
        self.crop_patches, self.run_length = self.run_length, config.mm_tokens_per_image
        self.two_way_layers = "all"

    def processor_settings(self, stored: dict[str, Any]) -> dict[str, Any]:
        crops = {"min_crop_size": 256, "max_num_crops": 4, "min_ratio_to_activate": 1.2}
        given = {key: value for key, value in stored.items() if value is not None}
        return {f"pan_and_scan_{key}": value for key, value in crops.items()} | given

    def largest_image(self, processor: Any) -> LargestImage:
        count = 1 + (processor.pan_and_scan_max_num_crops if processor.do_pan_and_scan else 0)
        return LargestImage(count * self.run_length, count * self.crop_patches, self.run_length)

    def lay_out(self, outputs: Mapping[str, Any]) -> Layout:
        text = one = f"\n\n{self.placeholder}{self.closing}\n\n"
        if num_crops := int(outputs["num_crops"][0]):
            crops = " ".join([one] * num_crops)
            text = f"Here is the original image {one} and here are some crops to help you see better {crops}"
        return Layout(text, [self.run_length] * (1 + num_crops))


class Gemma4(VisionFamily):
    processor = "Gemma4ImageProcessor"
    num_positions_key: ClassVar = "position_embedding_size"
    modules: ClassVar[tuple[str, ...]] = ("vision_tower", "embed_vision")
    inputs = ("pixel_values", "image_position_ids")
    keeps_hidden_states = False

    def read(self, config: Any, spell: Spell) -> None:
        self.written = self.placeholder
        self.opening, self.closing = spell("boi_token", config.boi_token_id), spell("eoi_token", config.eoi_token_id)
        self.padding_id = config.text_config.pad_token_id or 0
        self.pooled: int = config.vision_config.pooling_kernel_size
        self.num_positions: int = getattr(config.vision_config, self.num_positions_key)  # along one side
        self.two_way_layers = "windowed" if config.text_config.use_bidirectional_attention == "vision" else None

    def fits(self, processor: Any, outputs: Mapping[str, Any]) -> bool:
        has_sizes = (processor.patch_size, processor.pooling_kernel_size) == (self.patch_size, self.pooled)
        return has_sizes and outputs["image_position_ids"].max() < self.num_positions

    def largest_image(self, processor: Any) -> LargestImage:
        num_patches = processor.max_soft_tokens * self.pooled**2
        return LargestImage(processor.max_soft_tokens, num_patches, processor.max_soft_tokens, num_patches**2)

    def lay_out(self, outputs: Mapping[str, Any]) -> Layout:
        return Layout(self.opening + self.placeholder + self.closing, [int(outputs["num_soft_tokens_per_image"][0])])


class Gemma4Unified(Gemma4):
    """It has no tower, only an embedding of large patches. Gemma 4's processor cuts those if it pools nothing."""

    num_positions_key: ClassVar = "mm_posemb_size"
    modules = ("embed_vision",)
    renamed: ClassVar = {
        "vision_embedder.": "embed_vision.",
        "embed_vision.embedding_projection.": "embed_vision.multimodal_embedder.embedding_projection.",
    }

    def read(self, config: Any, spell: Spell) -> None:
        super().read(config, spell)
        self.patch_size, self.pooled = self.patch_size * self.pooled, 1
        self.two_way_layers = "all" if self.two_way_layers else None

    def processor_settings(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored | {"patch_size": self.patch_size, "pooling_kernel_size": 1}


class Pixtral(VisionFamily):
    """Also Mistral 3. An image keeps its shape, and each of its rows is a run."""

    processor = "PixtralImageProcessor"
    inputs = ("pixel_values", "image_sizes")

    def read(self, config: Any, spell: Spell) -> None:
        self.written = self.placeholder
        self.token_size: int = self.patch_size * getattr(config, "spatial_merge_size", 1)

    def processor_settings(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored | {"patch_size": self.token_size}

    def fits(self, processor: Any, outputs: Mapping[str, Any]) -> bool:
        return True

    def largest_image(self, processor: Any) -> LargestImage:
        per_side = math.ceil(processor.size["longest_edge"] / self.token_size)
        num_patches = (per_side * self.token_size // self.patch_size) ** 2
        return LargestImage(per_side**2, num_patches, per_side, num_patches**2)

    def lay_out(self, outputs: Mapping[str, Any]) -> Layout:
        num_rows, num_columns = (int(size) // self.token_size for size in outputs["image_sizes"][0])
        return Layout("[IMG_BREAK]".join([self.placeholder] * num_rows) + "[IMG_END]", [num_columns] * num_rows)


VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), Qwen2VL),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), Qwen3VL),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), Qwen35),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "mistral3": Pixtral,
    "llava": VisionFamily,
}
LLAVA_TOWERS = {"clip_vision_model": VisionFamily, "siglip_vision_model": VisionFamily, "pixtral": Pixtral}


def vision_family(config: Any, spell: Spell) -> VisionFamily:
    if config.model_type != "llava":
        return VISION_FAMILIES[config.model_type](config, spell)
    if (tower := config.vision_config.model_type) not in LLAVA_TOWERS:
        raise CheckpointError(f"Its vision tower is a {tower}. LLaVA's may be {', '.join(LLAVA_TOWERS)}.")
    return LLAVA_TOWERS[tower](config, spell)
