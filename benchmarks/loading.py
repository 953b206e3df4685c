"""Peak memory and time of loading, on random checkpoints of Llama-3.2-1B's shape. For Linux.

python benchmarks/loading.py [--layers 16 ...] [--kinds gptq ...]
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

HIDDEN, MLP, KEYS, VOCAB, GROUP = 2048, 8192, 512, 128256, 128
# The first two are stored in 4 bits. The others are stored in bfloat16 and converted while loading.
KINDS = ("gptq", "awq", "int4", "int8")


def projections(hidden: int, mlp: int, keys: int) -> dict[str, tuple[int, int]]:
    return {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }


def llama_config(hidden: int, mlp: int, keys: int, vocab: int, num_layers: int, context: int) -> dict[str, object]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "vocab_size": vocab,
        "num_hidden_layers": num_layers,
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": keys // 64,
        "max_position_embeddings": context,
        "tie_word_embeddings": True,
    }


def write_checkpoint(folder: Path, kind: str, num_layers: int) -> None:
    import torch
    from safetensors.torch import save_file

    def projection(n: int, k: int) -> dict[str, torch.Tensor]:
        if kind not in ("gptq", "awq"):
            return {"weight": torch.randn(n, k, dtype=torch.bfloat16) / 50}
        return {
            "qweight": torch.randint(-(2**31), 2**31, (k // 8, n) if kind == "gptq" else (k, n // 8)).int(),
            "qzeros": torch.full((k // GROUP, n // 8), 0x77777777, dtype=torch.int32),
            "scales": torch.rand(k // GROUP, n).half() / 200,
        }

    shapes = projections(HIDDEN, MLP, KEYS)
    layer = {f"{name}.{key}": each for name, shape in shapes.items() for key, each in projection(*shape).items()}
    layer |= {f"{name}_layernorm.weight": torch.ones(HIDDEN) for name in ("input", "post_attention")}
    tensors = {f"model.layers.{i}.{name}": each.clone() for i in range(num_layers) for name, each in layer.items()}
    tensors["model.embed_tokens.weight"] = torch.randn(VOCAB // 64, HIDDEN, dtype=torch.bfloat16).repeat(64, 1)
    save_file(tensors | {"model.norm.weight": torch.ones(HIDDEN)}, folder / "model.safetensors")
    config = llama_config(HIDDEN, MLP, KEYS, VOCAB, num_layers, context=131072)
    config["quantization_config"] = {"quant_method": kind, "group_size": GROUP} if kind in ("gptq", "awq") else None
    (folder / "config.json").write_text(json.dumps(config))


def status_bytes(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(name))


def measure(folder: Path, kind: str) -> tuple[int, int, float]:
    """In a fresh process that has only imported `LLM`: the packed size, the peak above that, and the seconds."""
    from nybble import LLM

    idle_bytes, start_s = status_bytes("VmRSS"), time.perf_counter()
    llm = LLM(folder, backend="cpu", quantization=kind if kind.startswith("int") else None)
    seconds = time.perf_counter() - start_s
    llm.generate([1, 2, 3])
    return llm.stats()["weight_bytes"], status_bytes("VmHWM") - idle_bytes, seconds


def run(kind: str, num_layers: int) -> tuple[int, int, float]:
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        fresh.submit(write_checkpoint, Path(folder), kind, num_layers).result()
        return fresh.submit(measure, Path(folder), kind).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[16])
    parser.add_argument("--kinds", choices=KINDS, nargs="+", default=KINDS)
    arguments = parser.parse_args()
    print("| weights | layers | packed, MB | peak above idle, MB | ratio | seconds |\n|---|---|---|---|---|---|")
    for kind in arguments.kinds:
        for num_layers in arguments.layers:
            packed, peak, seconds = run(kind, num_layers)
            sizes = f"{packed / 1e6:.0f} | {peak / 1e6:.0f} | {peak / packed:.2f}"
            print(f"| {kind} | {num_layers} | {sizes} | {seconds:.1f} |")
