"""Slower ways to run an op, for a GPU on which the usual way gives wrong results."""

from nybble.errors import KernelError

SHIPPED_TILE = "the fused GEMM with its shipped tile"
PAGED = "the paged kernel for every prompt"
# These and the ones after them also run without pipelining, and without overlapping launches.
PLAIN = "a plain launch"
VENDOR_GEMM = "the vendor's GEMM"
PREFILL_KERNEL = "the prefill kernel for every token"
RECURRENT = "the recurrent kernel for every token"

# By op, in the order in which they are tried.
LADDERS = {
    "linear": (SHIPPED_TILE, PLAIN, VENDOR_GEMM),
    "attention": (PAGED, PLAIN, PREFILL_KERNEL),
    "latent_attention": (PLAIN, PREFILL_KERNEL),
    **dict.fromkeys(("delta_net", "mamba"), (PLAIN, RECURRENT)),
    **dict.fromkeys(("route", "moe", "rope_write", "add_norm", "activate", "add"), (PLAIN,)),
    **dict.fromkeys(("latent_write", "linear_heads", "short_conv", "add_lora"), (PLAIN,)),
}


class Fallbacks:
    """A scope is an op's name, perhaps followed by the steps that it is limited to."""

    def __init__(self) -> None:
        self.in_use: dict[str, str] = {}
        self.last_scope: str | None = None  # tells the start-up check which one an op would follow

    def of(self, scope: str) -> str | None:
        self.last_scope = scope
        return self.in_use.get(scope)

    def step_down(self, scope: str, problem: str) -> None:
        ladder = LADDERS.get(scope.partition(" ")[0], ())
        index = ladder.index(self.in_use[scope]) + 1 if scope in self.in_use else 0
        if index == len(ladder):
            raise KernelError(f"On this GPU, Triton's {scope} {problem}, and so does every other way to run it.")
        self.in_use[scope] = ladder[index]
