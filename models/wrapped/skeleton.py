"""transformers' model with no weights, and the places at which we reach into it."""

import copy
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from nybble.models.config import ModelConfig

Run = Callable[..., Any]
INTERFACE = "nybble"  # our name in transformers' table of attention functions


def build_skeleton(config: ModelConfig, attention: str = "eager") -> Any:
    """On the meta device, but for the buffers that no checkpoint holds."""
    import transformers

    assert config.wrapped
    whole, kind = copy.deepcopy(config.wrapped.config), getattr(transformers, config.wrapped.class_name)
    if not isinstance(whole, kind.config_class):  # the class of the text model alone
        whole = whole.get_text_config()
    attention = attention if kind._supports_sdpa else "eager"
    settings = {"attn_implementation": attention, "experts_implementation": "eager"}
    with torch.device("meta"):
        try:
            model = kind._from_config(whole, **settings)
        except ImportError:  # a tower may need a package that the text does not
            if whole.get_text_config() is whole:
                raise
            model = transformers.AutoModelForCausalLM.from_config(whole.get_text_config(), **settings)
    make_buffers(model, model)
    for module in model.modules():
        if type(module).__name__ == "Llama4TextMoe":
            _route_llama4(module)
    return model.eval().requires_grad_(False)


def make_buffers(module: nn.Module, owner: Any) -> None:
    """What no checkpoint holds, such as the rope's frequencies, is made as from_pretrained makes it."""
    owner = module if hasattr(module, "_init_weights") else owner
    for name, buffer in module.named_buffers(recurse=False):
        if name in module._non_persistent_buffers_set:
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    if module._non_persistent_buffers_set:
        owner._init_weights(module)
    for child in module.children():
        make_buffers(child, owner)


def stored_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Its own, which a checkpoint would hold."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def is_plain(module: nn.Module) -> bool:
    """A linear layer or an embedding whose class adds nothing."""
    forwards = nn.Linear.forward, nn.Embedding.forward
    return type(module).forward in forwards or type(module).__name__ in ("Conv1D", "FalconLinear")


def set_tensor(module: nn.Module, name: str, values: Tensor) -> Tensor:
    is_parameter = name in module._parameters
    tensor = nn.Parameter(values, requires_grad=False) if is_parameter else values.detach()
    setattr(module, name, tensor)
    return tensor


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layer, which keeps inputs by outputs."""
    return type(module).__name__ == "Conv1D"


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def is_experts(module: nn.Module) -> bool:
    """Of transformers' experts interface, which takes the tokens, their experts and those experts' shares."""
    return hasattr(module, "has_gate") and hasattr(module, "down_proj")


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return vars(self)["run"](x)


class _Embedding(nn.Embedding):
    def forward(self, x: Tensor) -> Tensor:
        return vars(self)["run"](x)


def reroute(module: nn.Module, run: Run) -> None:
    """`run` does the module's work. What a subclass adds round `super().forward`, such as a scale, still happens."""
    kind: Any = type(module)
    base, inner = (nn.Linear, _Linear) if isinstance(module, nn.Linear) else (nn.Embedding, _Embedding)
    if not isinstance(module, base) or is_plain(module):
        vars(module)["forward"] = run
        return
    vars(module)["run"] = run
    if not isinstance(module, inner):
        module.__class__ = _with_inner(kind, inner)


def restore(module: nn.Module) -> None:
    vars(module).pop("forward", None)
    if vars(module).pop("run", None):
        module.__class__ = type(module).__bases__[0]


@cache
def _with_inner(kind: type, inner: type) -> type:
    return type(kind.__name__, (kind, inner), {})


def set_attention(model: nn.Module, name: str, attend: Run | None = None) -> None:
    """Chooses an entry of transformers' table. Ours hand over to `attend`, which is this model's own."""
    from transformers import AttentionInterface, PreTrainedConfig

    if attend:
        AttentionInterface.register(name, _attend)
    for module in model.modules():
        vars(module)["paged_attention"] = attend
    configs = [getattr(module, "config", None) for module in model.modules()]
    for config in {id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values():
        config._attn_implementation = name


def _attend(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return vars(module)["paged_attention"](module, *args, **kwargs), None


def _route_llama4(moe: Any) -> None:
    """Its own `forward` runs every expert on every token. A share scales the expert's input, and not its output."""
    flags = {"has_gate": True, "has_bias": False, "is_transposed": True, "is_concatenated": True}
    vars(moe.experts).update(flags)
    moe.__class__ = _with_forward(moe.__class__, _llama4_moe)


@cache
def _with_forward(kind: type, forward: Run) -> type:
    return type(kind.__name__, (kind,), {"forward": forward})


def _llama4_moe(moe: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    rows = hidden_states.reshape(-1, moe.hidden_dim)
    all_shares, scores = moe.router(rows)
    shares, chosen = all_shares.topk(moe.top_k)
    inputs = (rows[:, None] * shares[..., None]).flatten(0, 1)
    routed = moe.experts(inputs, chosen.view(-1, 1), torch.ones_like(inputs[:, :1]))
    return moe.shared_expert(rows) + routed.view(len(rows), moe.top_k, -1).sum(1), scores
