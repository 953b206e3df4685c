"""A vision tower and its projector: transformers' own model, with the language model taken out."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from nybble.errors import CheckpointError
from nybble.models.config import NOT_ARCHITECTURE
from nybble.models.vision.families import VISION_FAMILIES, LargestImage, Spell, vision_family
from nybble.models.vision.processing import ProcessedImage
from nybble.models.wrapped.skeleton import make_buffers

Readers = Mapping[str, Callable[[], Tensor]]  # by the name of a tensor in the tower


class Tower:
    """Built from the config alone, on the meta device."""

    def __init__(self, stored: Mapping[str, Any], spell: Spell, dtype: torch.dtype, device: torch.device) -> None:
        """`stored` is config.json."""
        from transformers import AutoConfig, AutoModel

        model_type = str(stored.get("model_type")).lower()
        if model_type not in VISION_FAMILIES:
            raise CheckpointError(f"nybble runs the vision towers of {', '.join(VISION_FAMILIES)}, not {model_type}.")
        self.dtype, self.device = dtype, device
        settings = {key: value for key, value in stored.items() if key not in (*NOT_ARCHITECTURE, "audio_config")}
        try:
            self.config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))
            self.family = vision_family(self.config, spell)
            with torch.device("meta"):
                self.model = AutoModel.from_config(self.config, attn_implementation="sdpa").eval()
        except CheckpointError:
            raise
        except Exception as error:  # transformers' checks raise many types
            raise CheckpointError(f"Its vision_config is not valid: {' '.join(str(error).split())}") from None
        for name in dict(self.model.named_children()).keys() - self.family.modules:
            delattr(self.model, name)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.model.state_dict().items()}
        self.hidden_size: int = self.config.text_config.hidden_size
        # Qwen3-VL also adds the output of some of the tower's layers to that of the language model's first ones.
        self.num_outputs = 1 + len(getattr(self.config.vision_config, "deepstack_visual_indexes", None) or ())

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.numel() for tensor in self.model.state_dict().values()) * self.dtype.itemsize

    @property
    def output_bytes_per_token(self) -> int:
        return self.num_outputs * self.hidden_size * self.dtype.itemsize

    def activation_bytes(self, image: LargestImage) -> int:
        """At the peak of encoding it. Norms and rope work in float32."""
        vision, itemsize = self.config.vision_config, self.dtype.itemsize
        width = getattr(vision, "embed_dim", None) or getattr(vision, "hidden_size", None) or vision.mm_embed_dim
        mlp_width = getattr(vision, "intermediate_size", None) or getattr(vision, "mlp_ratio", 0) * width
        num_kept = 4 + (vision.num_hidden_layers if self.family.keeps_hidden_states else 0)
        num_pixels = 3 * self.family.patch_size**2 * getattr(vision, "temporal_patch_size", 1)
        sublayer = max(width * (4 * itemsize + 6 * 4), 3 * mlp_width * itemsize)
        per_patch = num_pixels * (4 + 2 * itemsize) + num_kept * width * itemsize + sublayer
        outputs = 3 * image.num_tokens * self.output_bytes_per_token
        return image.num_patches * per_patch + image.num_masked * (itemsize + 1) + outputs

    def load(self, readers: Readers) -> None:
        make_buffers(self.model, self.model)
        tensors = {name: read().to(self.device, self.dtype) for name, read in readers.items()}
        self.model.load_state_dict(tensors, assign=True)
        self.model.to(self.device)

    @torch.no_grad()
    def encode(self, image: ProcessedImage) -> Tensor:
        """[tokens, num_outputs, hidden_size], for its runs end to end."""
        inputs = {name: torch.tensor(array, device=self.device) for name, array in image.inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self.dtype)
        output = self.model.get_image_features(**inputs, return_dict=True)
        features = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        joined = [parts if isinstance(parts, Tensor) else torch.cat(list(parts)) for parts in features]
        return torch.stack([part.reshape(-1, self.hidden_size) for part in joined], 1).to(self.dtype)
