"""Distils a draft head for SmolLM2-135M-Instruct on a CPU, and times it on chat prompts that it has not seen.

python benchmarks/draft_head.py FOLDER [--answers 1536] [--epochs 6] [--quantization int8] [--rounds 3]

The head is saved in speculators' EAGLE-3 layout. If FOLDER has one already, it is only timed.

With so little text, it learns as the first EAGLE did: it reads only the last hidden state and predicts the next one,
and its LM head is the target's. Both are seen through a fixed whitening matrix.
"""

import argparse
import json
import random
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import save_file
from speculation import answer
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRotaryEmbedding

from nybble import LLM, SamplingParams
from nybble.app.quantize.prompts import LANGUAGES, TASKS, TOPICS
from nybble.engine.engine import Engine
from nybble.engine.options import EngineOptions
from nybble.kernels.backend import Batch

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT_VOCAB_SIZE, ANSWER_TOKENS, ANSWERS_PER_STEP, LEARNING_RATE = 6144, 192, 12, 4e-3
OWN_FEATURES_SHARE = 0.3  # of its inputs are its own predictions from the epoch before, as they are within a draft
REQUESTS = (
    *("Explain {topic} to a beginner.", "Why does {topic} matter?", "Write a short story that involves {topic}."),
    *("How can I learn more about {topic}?", "What is the difference between {topic} and {other}?"),
    *("Write an email to a friend about {topic}.", "Give me some tips on {topic}.", "Describe {topic} in detail."),
    *("I am worried about {topic}. What should I do?", "Tell me a story about a child who discovers {topic}."),
    *("What are the pros and cons of {topic}?", "How does {topic} work?", "Help me plan a day around {topic}."),
    "Write a {language} function that {task}, and explain it.",
)
HELD_OUT = (
    "Tell me a story about a fox who learns to sail.",
    "Why do leaves change colour in autumn? Explain in detail.",
    "I am moving to a new city next month. How can I make friends there?",
    "What should I pack for a week of camping in the rain?",
    "My landlord has not fixed the heating. Draft a polite complaint.",
    "Is it better to run in the morning or in the evening?",
    "In Python, how do I remove the duplicates from a list and keep its order?",
    "Who was Marie Curie, and what is she remembered for?",
)


@dataclass
class Example:
    token_ids: Tensor
    num_prompt_tokens: int
    features: Tensor  # of each token but the last
    predicted: Tensor = field(init=False)  # the head's own, for the same tokens
    likeliest: Tensor = field(init=False)  # the target's next tokens within the answer, in the head's vocabulary
    probabilities: Tensor = field(init=False)


def write_answers(count: int, threads: int | None) -> list[Example]:
    """The target answers prompts, and its last hidden states are kept as it goes."""
    rng = random.Random(0)
    prompts = [
        rng.choice(REQUESTS).format(
            topic=rng.choice(TOPICS), other=rng.choice(TOPICS), language=rng.choice(LANGUAGES), task=rng.choice(TASKS)
        )
        for _ in range(count)
    ]
    options = {"enable_prefix_caching": False, "preemption_mode": "recompute", "enforce_eager": True}
    engine = Engine(TARGET, EngineOptions(quantization="int8", max_model_len=512, threads=threads, **options))
    runs, run_in = list[tuple[list[int], list[Tensor]]](), dict[int, int]()  # of tokens; and by their first block

    def keep_hidden_states(model: nn.Module, arguments: tuple[Batch, ...], hidden: Tensor) -> None:
        batch, starts = arguments[0], arguments[0].chunk_starts.tolist()
        blocks, token_ids, rows = (
            batch.block_tables[batch.table_starts].tolist(),
            batch.token_ids.tolist(),
            hidden.bfloat16(),
        )
        for block, length, (start, end) in zip(blocks, batch.lengths.tolist(), pairwise(starts), strict=True):
            if length == end - start:
                run_in[block] = len(runs)
                runs.append(([], []))
            runs[run_in[block]][0].extend(token_ids[start:end])
            runs[run_in[block]][1].append(rows[start:end])

    engine.model.register_forward_hook(keep_hidden_states)
    tokenizer, texts = AutoTokenizer.from_pretrained(TARGET), []
    for seed, prompt in enumerate(prompts):
        chat = [{"role": "user", "content": prompt}]
        texts.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
        engine.add_request(seed, texts[-1], SamplingParams(temperature=0.7, max_tokens=ANSWER_TOKENS, seed=seed))
    prompt_lengths = list(map(len, texts))
    while engine.has_work:
        for update in engine.step():
            texts[update.request_id] += [choice.token_id for choice in update.choices]
    features_of = {tuple(token_ids): torch.cat(rows) for token_ids, rows in runs}
    return [
        Example(torch.tensor(token_ids), length, features_of[tuple(token_ids[:-1])])
        for token_ids, length in zip(texts, prompt_lengths, strict=True)
    ]


class Layer(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        size, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm, self.hidden_norm = nn.RMSNorm(size, eps), nn.RMSNorm(size, eps)
        self.self_attn = LlamaAttention(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(self.self_attn, name, nn.Linear(2 * size, getattr(self.self_attn, name).out_features, bias=False))
        self.post_attention_layernorm = nn.RMSNorm(size, eps)
        self.mlp = LlamaMLP(config)


class Head(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.rope = LlamaRotaryEmbedding(config)
        self.layers = nn.ModuleList([Layer(config)])
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, embedded: Tensor, features: Tensor) -> Tensor:
        layer: Any = self.layers[0]
        x = layer.hidden_norm(features)
        rope = self.rope(x, torch.arange(x.shape[1])[None])
        x = x + layer.self_attn(torch.cat([layer.input_layernorm(embedded), x], -1), rope, None)[0]
        return self.norm(x + layer.mlp(layer.post_attention_layernorm(x)))


def train(head: Head, examples: list[Example], embedding: Tensor, lm_head: Tensor, epochs: int) -> None:
    matrices = [parameter for parameter in head.parameters() if parameter.ndim == 2]
    optimizers = (
        torch.optim.Muon(matrices, LEARNING_RATE, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([parameter for parameter in head.parameters() if parameter.ndim == 1], LEARNING_RATE),
    )
    by_length = sorted(examples, key=lambda example: len(example.token_ids))
    batches = [by_length[start : start + ANSWERS_PER_STEP] for start in range(0, len(examples), ANSWERS_PER_STEP)]
    for epoch in range(epochs):
        random.Random(epoch).shuffle(batches)
        agreements = []
        for step, batch in enumerate(batches, epoch * len(batches)):
            loss, agreement = batch_loss(head, batch, embedding, lm_head)
            loss.backward()
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 - 2 * step / (epochs * len(batches)))
                optimizer.step()
                optimizer.zero_grad()
            agreements.append(agreement)
        print(f"Epoch {epoch + 1}: the same first choice for {median(agreements):.0%} of the tokens", flush=True)


def batch_loss(head: Head, batch: list[Example], embedding: Tensor, lm_head: Tensor) -> tuple[Tensor, float]:
    def padded(rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True)

    features = padded([example.features for example in batch]).float()
    own = padded([example.predicted for example in batch])
    inputs = torch.where(torch.rand(*own.shape[:2], 1) < OWN_FEATURES_SHARE, own, features)[:, :-1]
    embedded = embedding[padded([example.token_ids[1:-1] for example in batch])]
    is_answer = padded([torch.arange(1, len(example.features)) >= example.num_prompt_tokens for example in batch])
    with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
        predicted = head(embedded, inputs)
        got, wanted = predicted[is_answer], features[:, 1:][is_answer]
        logits = got @ lm_head.T
    for example, rows in zip(batch, predicted.detach().bfloat16(), strict=True):
        count = example.num_prompt_tokens  # a draft never starts within the prompt
        example.predicted = torch.cat([example.features[:count], rows[count - 1 : len(example.features) - 1]])
    likeliest = torch.cat([example.likeliest for example in batch])
    log_probs = logits.log_softmax(1).gather(1, likeliest)
    cross_entropy = -(log_probs * torch.cat([example.probabilities for example in batch])).sum(1).mean()
    is_right = logits[:256].argmax(1) == likeliest[:256, 0]
    return cross_entropy + 4 * functional.mse_loss(got, wanted), float(is_right.float().mean())


def distil(folder: Path, num_answers: int, epochs: int, threads: int | None) -> None:
    start_s = time.perf_counter()
    examples = write_answers(num_answers, threads)
    answers = torch.cat([example.token_ids[example.num_prompt_tokens :] for example in examples])
    print(f"{len(answers):,} tokens of answers in {time.perf_counter() - start_s:.0f} s", flush=True)
    target: Any = AutoModelForCausalLM.from_pretrained(TARGET).requires_grad_(False)
    embedding, norm_weight = target.lm_head.weight.float(), target.model.norm.weight.float()
    # Of equally common tokens, the tokenizer's earlier ones are commoner elsewhere.
    counts = answers.bincount(minlength=len(embedding)) - torch.linspace(0, 4, len(embedding))
    token_ids = counts.topk(DRAFT_VOCAB_SIZE).indices.sort().values
    sample = torch.cat([example.features for example in examples[:256]]).double()
    variances, axes = torch.linalg.eigh(sample.T @ sample / len(sample))
    scales = variances.clamp_min(variances.median() / 16).rsqrt()
    whitening, lm_head = (axes * scales).T.float(), embedding[token_ids] @ (axes / scales).float()
    for example in examples:
        features = example.features.float() @ whitening.T
        logits, example.likeliest = (features[example.num_prompt_tokens :] @ lm_head.T).topk(8)
        example.probabilities = (2 * logits).softmax(1)  # sharpened, since the likeliest token matters most
        example.features = example.predicted = features.bfloat16()

    torch.manual_seed(0)
    keys = (
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
        "rms_norm_eps",
    )
    config = LlamaConfig(num_hidden_layers=1, **{key: getattr(target.config, key) for key in keys})
    config._attn_implementation = "sdpa"
    head = Head(config)
    train(head, examples, embedding, lm_head, epochs)

    tensors = head.state_dict() | {"fc_norm.0.weight": norm_weight, "fc.weight": whitening, "lm_head.weight": lm_head}
    tensors = {name: tensor.bfloat16().contiguous() for name, tensor in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors | {"d2t": token_ids - torch.arange(DRAFT_VOCAB_SIZE)}, folder / "model.safetensors")
    settings = {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": config.to_diff_dict(),
        "draft_vocab_size": DRAFT_VOCAB_SIZE,
        "eagle_aux_hidden_state_layer_ids": [target.config.num_hidden_layers],
        **dict.fromkeys(("norm_before_residual", "fc_norm", "norm_output"), True),
    }
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
    print(f"Distilled in {time.perf_counter() - start_s:.0f} s", flush=True)


def compare(folder: Path, quantization: str, num_rounds: int, questions: list[str], threads: int | None) -> None:
    """One greedy stream. The engines take turns, and must agree."""
    plain, drafting = (
        LLM(TARGET, quantization=quantization, speculative_model=drafts, threads=threads) for drafts in ("none", folder)
    )
    print("| prompt | tokens/s without | times as fast | drafts accepted | tokens a step |\n" + "|---" * 5 + "|")
    totals = [0.0, 0.0]
    for question in questions:
        before = drafting.stats()
        rounds = [[answer(llm, question, str(index)) for llm in (plain, drafting)] for index in range(num_rounds)]
        tokens = rounds[0][0][0]
        if any(own != tokens for turn in rounds for own, _, _ in turn):
            raise SystemExit(f"The head changed the answer to: {question}")
        seconds = [median(turn[index][1] for turn in rounds) for index in range(2)]
        totals = [total + own for total, own in zip(totals, seconds, strict=True)]
        accepted, drafted = (drafting.stats()[key] - before[key] for key in ("num_accepted_tokens", "num_draft_tokens"))
        per_step = len(tokens) / (len(tokens) - accepted / num_rounds)
        cells = f"{len(tokens) / seconds[0]:.0f} | {seconds[0] / seconds[1]:.2f} | {accepted / max(drafted, 1):.0%}"
        print(f"| {question} | {cells} | {per_step:.2f} |", flush=True)
    print(f"All together: {totals[0] / totals[1]:.2f} times as fast.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--answers", type=int, default=1536, help="that the head learns from")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--quantization", default="int8", help="of the model and the head that are timed, or none")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=len(HELD_OUT), help="that are timed")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    if not (arguments.folder / "config.json").exists():
        distil(arguments.folder, arguments.answers, arguments.epochs, arguments.threads)
    questions = list(HELD_OUT[: arguments.prompts])
    compare(arguments.folder, arguments.quantization, arguments.rounds, questions, arguments.threads)
