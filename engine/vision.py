"""Decides at start-up whether a model can see. One that cannot still serves text, and says why it takes no images."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nybble.display import format_bytes
from nybble.engine.image_encoder import ImageEncoder
from nybble.engine.limits import NO_TOWER, Limits
from nybble.engine.machine import usable_cores
from nybble.engine.options import EngineOptions
from nybble.engine.sizing import NO_TOWER_BYTES, MemoryPlan, TowerBytes, batch_limits
from nybble.engine.startup import PendingModel
from nybble.errors import CheckpointError, OptionError
from nybble.models.checkpoint.gguf.checkpoint import TOWERS
from nybble.models.tokenization.tokenizer import Tokenizer
from nybble.models.vision.families import LargestImage
from nybble.models.vision.merging import ImageMerger
from nybble.models.vision.mmproj import Mmproj, open_mmproj
from nybble.models.vision.processing import ImageProcessor, VisionInfo
from nybble.models.vision.processor_files import choose_processor, read_processor_settings
from nybble.models.vision.tower import Tower
from nybble.quant.mmproj import claim_mmproj
from nybble.quant.tower import claim_tower

log = logging.getLogger(__name__)

MIN_CACHED_TOKENS = 8192  # of the tower's output. The cache also holds at least the largest image's
MIN_CONTEXT = 8192  # a tower may shorten the context to this, and no further
MAX_TOKENS_ON_CPU = 4096  # for an image. The tower's work grows with the square of it
SMALLER_IMAGES = (4096, 1024)  # tokens. Where the largest image does not fit in memory, these are tried
GetTokenizer = Callable[[], Tokenizer | None]  # `inspect` loads one only for a model that has a tower
PlanMemory = Callable[[TowerBytes], MemoryPlan]


class PendingVision:
    """Checked against the checkpoint and the options, and not yet loaded. `info` is None once it cannot see."""

    def __init__(self, target: PendingModel, get_tokenizer: GetTokenizer, options: EngineOptions) -> None:
        self._target, self._options = target, options
        self.info: VisionInfo | None = None
        self.why_blind = NO_TOWER
        self._mmproj: Mmproj | None = None
        if options.mmproj and not target.checkpoint.gguf:
            raise OptionError(f"--mmproj is for GGUF files, and {target.checkpoint.source.name} is none. Leave it out.")
        if options.language_model_only or not options.max_images:
            flag = "--language-model-only" if options.language_model_only else "a --limit-mm-per-prompt of 0 images"
            self.why_blind = f"It was started with {flag}."
            return
        with self._or_blind():
            self._describe(get_tokenizer)

    @property
    def needs_whole_images(self) -> bool:
        return bool(self.info and self.info.family.two_way_layers)

    def make_room_for_weights(self) -> None:
        """Where weights leave the GPU, the room for the largest images would slow every token down."""
        if self.info and self._largest.num_tokens > SMALLER_IMAGES[0]:
            self._limit_images(SMALLER_IMAGES[0], "For lack of memory", logging.WARNING)

    def with_room(self, options: EngineOptions) -> EngineOptions:
        """Two-way attention needs a whole run of an image in one step, beside a token of every other sequence."""
        if not self.needs_whole_images:
            return options
        num_seqs, num_tokens = batch_limits(options, self._tower.device)
        if num_tokens >= (needed := self._largest.longest_run + num_seqs):
            return options
        if options.max_num_batched_tokens:
            log.warning("--max-num-batched-tokens is raised to %d: this model reads an image in one step.", needed)
        return replace(options, max_num_seqs=num_seqs, max_num_batched_tokens=needed)

    def fit(self, plan_memory: PlanMemory) -> MemoryPlan:
        """The plan with the tower if that leaves enough for text, and else the one without."""
        alone = plan_memory(NO_TOWER_BYTES)
        enough = min(alone.limits.max_model_len, self._options.max_model_len or MIN_CONTEXT)
        with self._or_blind():
            while self.info:
                needed = self.num_bytes
                try:
                    plan = plan_memory(needed)
                    if plan.limits.max_model_len >= enough:
                        return plan
                except OptionError:
                    pass
                size = next((size for size in SMALLER_IMAGES if size < self._largest.num_tokens), 0)
                if not (size and self._limit_images(size, "For lack of memory", logging.WARNING)):
                    raise CheckpointError(
                        f"Its vision tower needs {format_bytes(needed.weights)} for its weights and "
                        f"{format_bytes(needed.step)} to run, which does not fit beside {enough:,} tokens of context. "
                        "Free some memory, or lower --max-model-len."
                    )
        return alone

    def own_files(self) -> list[Path]:
        """Those with the tower's weights, where they are not the model's. This downloads them."""
        if self.info and self._mmproj:
            with self._or_blind():
                return list(map(self._mmproj.source.path, self._mmproj.store.parts))
        return []

    def spare_rope_rows(self, limits: Limits) -> int:
        return limits.max_num_batched_tokens if self.info and self.info.family.rope_sections else 0

    def load(self, limits: Limits) -> ImageEncoder | None:
        if self.info:
            with self._or_blind():
                self._tower.load(self._readers)
                num_tokens = min(self._largest.num_tokens, limits.max_model_len)
                log.info(
                    f"Vision tower: {format_bytes(self._tower.weight_bytes)} of the weights. A prompt takes up to "
                    f"{self.info.max_images:,} images, of up to {num_tokens:,} tokens each."
                )
                threads = self._options.threads or usable_cores()
                return ImageEncoder(self._tower, self._merger, max(num_tokens, MIN_CACHED_TOKENS), threads)
        return None

    @contextmanager
    def _or_blind(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            if self._options.mmproj:  # the user asked for this very file
                raise OptionError(f"Cannot use --mmproj with {self._target.checkpoint.source.name}. {error}") from None
            self.info, self.why_blind = None, str(error)
            log.warning("This model will take only text. %s", error)

    def _describe(self, get_tokenizer: GetTokenizer) -> None:
        checkpoint, model = self._target.checkpoint, self._target.model
        mmproj = self._open_mmproj() if checkpoint.gguf else None
        if mmproj is None and not checkpoint.config.get("vision_config"):
            return
        if (tokenizer := get_tokenizer()) is None:
            raise CheckpointError("It has no tokenizer files.")
        vocabulary = tokenizer.inner.get_added_vocab()
        stored = mmproj.config(model.config, vocabulary) if mmproj else checkpoint.config
        self._tower = tower = Tower(stored, partial(_spell, tokenizer), model.backend.dtype, model.backend.device)
        self._readers = claim_mmproj(tower, mmproj) if mmproj else claim_tower(tower, self._target.reader)
        rope = getattr(model.config.hf, "rope_parameters", None) or {}
        sections = mmproj.rope_sections if mmproj else rope.get("mrope_section")
        self._merger = ImageMerger(model, tower.family, sections)
        if tower.family.placeholder not in vocabulary:
            raise CheckpointError("Its tokenizer has no special token for an image. Restore the one that it came with.")
        settings = mmproj.processor_settings() if mmproj else read_processor_settings(checkpoint.source)
        name, settings = choose_processor(tower.family, settings, self._options.mm_processor_kwargs or {})
        token_id = tower.config.image_token_id if tower.config.image_token_id < model.config.vocab_size else 0
        placeholder_id = vocabulary[tower.family.placeholder]
        self._take(VisionInfo(tower.family, name, settings, placeholder_id, token_id, self._options.max_images))
        if tower.device.type == "cpu" and self._largest.num_tokens > MAX_TOKENS_ON_CPU:
            self._limit_images(MAX_TOKENS_ON_CPU, "On a CPU", logging.INFO)

    def _open_mmproj(self) -> Mmproj | None:
        checkpoint = self._target.checkpoint
        self._mmproj = mmproj = open_mmproj(checkpoint.source, self._options.mmproj)
        if mmproj is None and any(name.startswith(TOWERS) for name in checkpoint.store.tensors):
            raise CheckpointError("Its vision tower is within its GGUF file, in Ollama's layout. Give one by --mmproj.")
        return mmproj

    def _take(self, info: VisionInfo) -> None:
        """Tries the processor, so that no request finds out that its settings are wrong."""
        from PIL import Image

        processor, is_given = ImageProcessor(info), bool(self._options.mm_processor_kwargs)
        try:
            if not processor.inner.do_resize:
                raise ValueError("do_resize must be true, since the memory plan needs a largest image")
            outputs = processor.run(Image.new("RGB", (64, 48), "white"))
            info.family.lay_out(outputs)
            self._largest = info.family.largest_image(processor.inner)
            if not info.family.fits(processor.inner, outputs):
                raise ValueError("their sizes are not those of the vision tower")
        except Exception as error:  # transformers' checks raise many types
            reason = " ".join(str(error).split()).rstrip(".")
            if is_given:
                raise OptionError(f"The image processor cannot use --mm-processor-kwargs: {reason}.") from None
            raise CheckpointError(f"The settings of its image processor are not valid: {reason}.") from None
        self.info = info

    def _limit_images(self, max_tokens: int, reason: str, level: int) -> bool:
        """False if the family cannot scale its images down, or the user has chosen their size."""
        assert self.info
        settings = self.info.family.with_max_tokens(self.info.processor_settings, max_tokens)
        if not settings or {"max_pixels", "size"} & set(self._options.mm_processor_kwargs or ()):
            return False
        log.log(
            level, "%s, images are scaled down to %d tokens. --mm-processor-kwargs sets max_pixels.", reason, max_tokens
        )
        self._take(replace(self.info, processor_settings=settings))
        return True

    @property
    def num_bytes(self) -> TowerBytes:
        """An image that is longer than the context is refused before the tower sees it."""
        if self.info is None:
            return NO_TOWER_BYTES
        context = self._options.max_model_len or self._target.model.config.rope.context_length
        share = min(context / self._largest.num_tokens, 1)
        largest = LargestImage(*(round(count * share) for count in self._largest))
        cached = max(largest.num_tokens, MIN_CACHED_TOKENS) * self._tower.output_bytes_per_token
        return TowerBytes(self._tower.weight_bytes, self._tower.activation_bytes(largest) + cached)


def _spell(tokenizer: Tokenizer, name: str, token_id: Any) -> str:
    added = tokenizer.inner.added_tokens_decoder.get(token_id)
    return str(getattr(tokenizer.inner, name, None) or added or "")
