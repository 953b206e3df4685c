"""Which image processor a model has, and its settings: the checkpoint's, under --mm-processor-kwargs."""

from collections.abc import Mapping
from typing import Any

from nybble.errors import CheckpointError, OptionError
from nybble.models.checkpoint.file_names import PROCESSOR_FILES
from nybble.models.checkpoint.source import Source
from nybble.models.vision.families import VisionFamily
from nybble.models.vision.processing import processor_class

VIDEO_SETTINGS = ("fps", "nframes", "num_frames", "min_frames", "max_frames", "do_sample_frames")  # no video is taken
OUR_SETTINGS = ("return_tensors", "return_row_col_info", "data_format", "input_data_format", "device")


def read_processor_settings(source: Source) -> dict[str, Any]:
    """transformers 5 keeps them within the first file."""
    settings = (source.read_json(PROCESSOR_FILES[0]) or {}).get("image_processor") or source.read_json(
        PROCESSOR_FILES[1]
    )
    if not isinstance(settings, dict):
        raise CheckpointError(f"It has no {PROCESSOR_FILES[1]}. Copy that from the model that it was made from.")
    return settings


def choose_processor(
    family: VisionFamily, stored: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """The name of its class, and its settings."""
    stated = stored.get("image_processor_type") or stored.get("feature_extractor_type") or "CLIPImageProcessor"
    name = family.processor or str(stated).replace("FeatureExtractor", "ImageProcessor")
    try:
        known = [key for key in processor_class(name).valid_kwargs.__annotations__ if key not in OUR_SETTINGS]
    except (AttributeError, ImportError):
        raise CheckpointError(f"This version of transformers has no {name} that works with Pillow.") from None
    if unknown := given.keys() - {*known, *VIDEO_SETTINGS}:
        raise OptionError(
            f"--mm-processor-kwargs has {min(unknown)!r}, which is no setting of {name}. It takes {', '.join(known)}."
        )
    overruled = ("min_pixels", "max_pixels") if "size" in given else ()  # they would take the place of `size`
    settings = {key: value for key, value in stored.items() if key not in (*overruled, *OUR_SETTINGS)}
    return name, family.processor_settings(settings | {key: given[key] for key in given if key in known})
