"""Shows a checkpoint's tensors under the names that transformers' modules have, by transformers' own rules."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from nybble.errors import UnsupportedError
from nybble.models.checkpoint.names import MIXTRAL_NAMES, NOT_THE_TEXT_MODEL
from nybble.models.checkpoint.store import TensorStore
from nybble.models.checkpoint.tensor_files import StoredTensor
from nybble.models.checkpoint.views import FLOATS
from nybble.models.wrapped.config import in_short
from nybble.models.wrapped.skeleton import is_experts, stored_tensors
from nybble.models.wrapped.tree import Tree

# A quantized module's tensors, which take the place of its `weight`.
QUANTIZED = re.compile(r"(.+?)\.(weight[._].+|qweight|qzeros|scales|g_idx|SCB|(input|activation)_\w*scale\w*)")
# Older versions of transformers saved the causal mask.
STORED_MASK = re.compile(r".*\.(attn|attention)\.(bias|masked_bias|causal_mask)")
Sources = list[tuple[str, StoredTensor]]  # each with the converter's pattern that it matches


class Conversion:
    def __init__(self, hf: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self._hf = hf
        transforms = get_model_conversion_mapping(hf)
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._renamings = [transform for transform in transforms if transform not in converters]
        # Experts are read one by one or from a stack, whichever a checkpoint has, so those need no converting.
        self._stackings = [converter for converter in converters if _stacks(converter)]
        self._converters = [converter for converter in converters if not _stacks(converter)]
        self._keys = set(hf.state_dict())
        self._modules = {path for path, module in hf.named_modules() if next(stored_tensors(module), None)}
        self._experts = {path for path, module in hf.named_modules() if is_experts(module)}
        self._ties: dict[str, str] = dict(hf.all_tied_weights_keys)
        self._buffers = {name for name, _ in hf.named_buffers()}
        # A result may be asked for a few rows or one expert at a time, and by several threads in turn.
        self._converted = lru_cache(maxsize=4)(_read_converted)
        self.unused: set[str] = set()  # of transformers' tensors: towers, and whatever else text never reaches

    def keep(self, tree: Tree) -> None:
        replaced = {tree.paths[module] for module in tree.ops}
        kept = {f"{tree.paths[module]}.{name}".lstrip(".") for _, module, name in tree.tensors}
        self.unused = {key for key in self._keys - kept if key.rpartition(".")[0] not in replaced}
        self._text_roots = set(map(_root, self._keys - self.unused))
        self._ends = {f"{end.path}.weight" for end in (tree.head, tree.decoder.embed_tokens)}
        self._layers_path = tree.decoder.layers.path

    def is_tied(self, head: str) -> bool:
        return any(f"{head}.weight" in pair and set(pair) == self._ends for pair in self._ties.items())

    def stays_float32(self, key: str) -> bool:
        patterns = [*(self._hf._keep_in_fp32_modules_strict or ()), *(self._hf._keep_in_fp32_modules or ())]
        is_router_bias = key in self._buffers and "bias" in key
        return is_router_bias or any(re.search(pattern, key) for pattern in patterns)

    def expert_names(self) -> tuple[dict[str, str], bool]:
        """How transformers wants experts that are stored one by one, and whether it can read those at all."""
        patterns = "".join(pattern for stacking in self._stackings for pattern in stacking.source_patterns)
        return MIXTRAL_NAMES if "w2" in patterns else {}, bool(self._stackings)

    def rename(self, store: TensorStore) -> None:
        if store.stored_names:
            return
        names, to_convert = {}, defaultdict(list)
        for stored_name, tensor in store.tensors.items():
            names[stored_name] = name = self._renamed(stored_name)
            if not (match := self._converter_of(stored_name)):
                continue
            converter, target, pattern = match
            if target in self.unused:
                self.unused.add(name)
            else:
                to_convert[converter, target].append((pattern, tensor))
                store.unclaimed.discard(stored_name)
                names[stored_name] = f"{name} unconverted"
        store.rename(names)
        for (converter, target), sources in to_convert.items():
            self._add_converted(store, converter, target, sources)
        for pair in self._ties.items():
            for missing, present in (pair, pair[::-1]):
                if missing not in store and present in store and set(pair) != self._ends:
                    store.add_view(missing, store[present])

    def forget_values(self) -> None:
        self._converted.cache_clear()

    def passes_over(self, name: str) -> bool:
        """Whether transformers too would do without this tensor, at least for text."""
        quantized = QUANTIZED.fullmatch(name)
        if name in self.unused or (quantized and f"{quantized[1]}.weight" in self.unused):
            return True
        text = self._hf.config.get_text_config()
        layer = re.match(rf"{re.escape(self._layers_path)}\.(\d+)\.", name)
        if layer and 0 <= int(layer[1]) - text.num_hidden_layers < (getattr(text, "num_nextn_predict_layers", 0) or 0):
            return True
        ignored = self._hf._keys_to_ignore_on_load_unexpected or ()
        is_made = name not in self._keys and (name in self._buffers or STORED_MASK.fullmatch(name) is not None)
        return is_made or any(re.search(pattern, name) for pattern in ignored)

    def is_foreign(self, name: str) -> bool:
        """Whether it belongs to a tower, or to another whole part that text does not need."""
        is_unused = self.passes_over(name) or NOT_THE_TEXT_MODEL.match(name) is not None
        return is_unused and _root(name) not in self._text_roots

    def _apply_renamings(self, name: str) -> str:
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        return name

    def _renamed(self, name: str) -> str:
        """A rule may be written for `weight` alone."""
        candidates = [self._apply_renamings(name)]
        if quantized := QUANTIZED.fullmatch(name):
            weight = self._apply_renamings(f"{quantized[1]}.weight")
            candidates.insert(0, f"{weight.removesuffix('.weight')}.{quantized[2]}")
        placed = [option for candidate in (*candidates, name) for option in self._with_prefixes(candidate)]
        found = next((option for option in placed if option in self._keys), None)
        return found or next(filter(self._is_in_a_module, placed), candidates[0])

    def _with_prefixes(self, name: str) -> Iterator[str]:
        """A checkpoint may hold the base model alone, or the text model within a multimodal one."""
        prefix = self._hf.base_model_prefix
        yield from (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}."), name.replace("language_model.", "", 1))

    def _is_in_a_module(self, name: str) -> bool:
        quantized = QUANTIZED.fullmatch(name)
        if (quantized[1] if quantized else name.rpartition(".")[0]) in self._modules - {""}:
            return True
        return not self._experts.isdisjoint(accumulate(name.split("."), "{}.{}".format))

    def _converter_of(self, name: str) -> tuple[Any, str, str] | None:
        """The converter, its first result, and the pattern that takes this tensor."""
        for converter in self._converters:
            renamed, pattern = converter.rename_source_key(self._apply_renamings(name))
            target = next((option for option in self._with_prefixes(renamed) if option in self._keys), None)
            if pattern is not None and target:
                return converter, target, pattern
        return None

    def _add_converted(self, store: TensorStore, converter: Any, target: str, sources: Sources) -> None:
        def convert(read: Callable[[StoredTensor], Tensor]) -> dict[str, Tensor]:
            own = copy.deepcopy(converter)
            for pattern, tensor in sources:
                own.add_tensor(target, tensor.name, pattern, partial(read, tensor))
            results = own.convert(target, model=self._hf, config=self._hf.config)
            return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

        first = sources[0][1]
        if first.dtype not in FLOATS:
            raise UnsupportedError(
                f"transformers rearranges {first.name} of {store.name} as it loads, which cannot be done to quantized "
                "weights. Use the original model with --quantization int4."
            )
        try:
            outlines = convert(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        except Exception as error:  # transformers' converters raise many types
            raise store.contradiction(first, f"cannot be converted to {target} ({in_short(error)})") from None
        for name, outline in outlines.items():
            fill = partial(_fill_converted, partial(self._converted, convert), name)
            store.add_view(name, replace(first, shape=tuple(outline.shape), dtype=outline.dtype, fill=fill))


def _root(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]


def _stacks(converter: Any) -> bool:
    return {type(op).__name__ for op in converter.operations} in (
        {"MergeModulelist"},
        {"MergeModulelist", "Concatenate"},
    )


def _fill_converted(converted: Callable[[], dict[str, Tensor]], name: str, out: Tensor, first: int) -> None:
    out.copy_(converted()[name].reshape(-1)[first : first + len(out)])


def _read_converted(convert: Callable[..., dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: values.contiguous() for name, values in convert(StoredTensor.read).items()}
