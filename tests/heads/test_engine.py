"""A head with each of the engine's features: the answers are those of plain decoding, and the drafts the oracle's."""

from dataclasses import replace
from itertools import cycle

import pytest
import torch
import triton

from nybble import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from nybble.engine import warm_up
from nybble.engine.cost_model import CostModel
from nybble.engine.outputs import Choice
from nybble.engine.proposer import HeadProposer
from nybble.engine.sizing import LOGITS_PER_SLICE
from tests.adapters import PROJECTIONS, write_lora
from tests.engine.test_proposer import chunk_of, costs_of
from tests.heads.published import add_mtp, write_eagle3
from tests.heads.test_heads import CPU, HOT, PROMPTS, TAPS, long
from tests.kernels.triton.launches import replace_launches
from tests.models.configs import write_family
from tests.tiny import EOS, EXACT, VOCAB_SIZE, copy_of, load_oracle, random_tokens, tokens_of
from tests.vision import tiny as vision

STEM = random_tokens(40)


@pytest.fixture(scope="module")
def eagle(tiny, tmp_path_factory):
    """For the tiny Llama: the head's folder, and its oracle."""
    folder = tmp_path_factory.mktemp("eagle")
    return folder, write_eagle3(folder, load_oracle(tiny), [0, 1], **{TAPS: [0, 1]})


def mixed_batch():
    kinds = [
        {"temperature": 0},
        {"top_p": 0.9, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "logprobs": 2},
        {"n": 3},
        {"n": 2, "use_beam_search": True, "temperature": 0},
        {"logit_bias": {7: 9, EOS: 9}, "min_tokens": 9, "stop": "zz", "ignore_eos": False, "prompt_logprobs": 1},
        {"structured_outputs": StructuredOutputsParams(regex="[a-z ]{12}"), "ignore_eos": False},
    ]
    params = [replace(HOT, seed=index, **kind) for index, kind in enumerate(kinds)]
    return [STEM[: 8 + 3 * index] for index in range(len(kinds))], params


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("eagle", {"preemption_mode": "swap", "async_scheduling": True}),
        long("eagle", {"preemption_mode": "recompute", "block_size": 1, "num_blocks": 70}),
        long("glm4-moe-lite", {"preemption_mode": "swap"}),
        long("qwen3.5", {"preemption_mode": "swap", "async_scheduling": True}),
        long("nemotron-h", {"preemption_mode": "recompute", "async_scheduling": True}),
    ],
    ids=str,
)
def test_a_mixed_batch_in_a_tiny_cache(tiny, eagle, with_mtp, drafts, name, options):
    folder, head, oracle = (tiny, *eagle) if name == "eagle" else (with_mtp(name)[0], "mtp", with_mtp(name)[1])
    plain = LLM(folder, **CPU | {"num_speculative_tokens": None}, speculative_model="none")
    llm = LLM(folder, **CPU | {"num_blocks": 22, "max_num_batched_tokens": 17} | options, speculative_model=head)
    got, expected = (engine.generate(*mixed_batch()) for engine in (llm, plain))
    assert [result.outputs for result in got] == [result.outputs for result in expected]  # bit for bit
    drafts.check(oracle)
    stats = llm.stats()
    assert stats["num_preemptions"] and bool(stats["num_swapped_blocks"]) == (options["preemption_mode"] == "swap")
    assert 0 < stats["num_accepted_tokens"] < stats["num_draft_tokens"] and stats["num_used_blocks"] == 0


def test_drafts_that_are_made_ahead_are_the_same_ones(tiny, eagle, drafts):
    """The sequences run to the very end of the context, which drafts for several at once then pass."""
    llms = [LLM(tiny, **CPU, speculative_model=eagle[0], max_model_len=24, async_scheduling=on) for on in (False, True)]
    results, tokens = [], []
    for llm in llms:
        results.append(llm.generate(PROMPTS, replace(HOT, max_tokens=None)))
        tokens.append([seen.chunk.draft for seen in drafts])
        drafts.check(eagle[1])
        drafts.clear()
    assert results[0] == results[1] and tokens[0] == tokens[1]
    in_turn, ahead = (llm.stats() for llm in llms)
    assert in_turn["num_overlapped_steps"] == 0 and ahead["num_overlapped_steps"] >= ahead["num_steps"] - 2
    assert ahead["num_replayed_steps"] and 0 < ahead["num_accepted_tokens"] < ahead["num_draft_tokens"]


def test_drafts_are_the_same_when_the_logits_come_in_slices(tiny, eagle, monkeypatch):
    def run():
        llm = LLM(tiny, **CPU, speculative_model=eagle[0], async_scheduling=True)
        results = llm.generate([*PROMPTS, STEM], replace(HOT, presence_penalty=1))
        return tokens_of(results), llm.stats()["num_accepted_tokens"], llm._engine._runner.forwards[1].max_head_rows

    monkeypatch.setattr(CostModel, "observe", lambda *_: None)
    tokens, num_accepted, _ = run()
    monkeypatch.setitem(LOGITS_PER_SLICE, "cpu", 2 * VOCAB_SIZE)
    assert run() == (tokens, num_accepted, 2) and num_accepted


def test_whole_steps_overlap_while_a_head_pauses_and_it_can_go_on_afterwards(tiny, eagle, drafts, monkeypatch):
    def propose(proposer, chunks, _):
        length, proposer.next_length = proposer.next_length, next(lengths)
        return [(length, ())] * len(chunks)

    lengths, params = cycle([0, 0, 0, 2, 3, 0, 1]), [replace(HOT, max_tokens=20, n=count) for count in (1, 2)]
    monkeypatch.setattr(HeadProposer, "propose", propose)
    llm = LLM(tiny, **CPU, speculative_model=eagle[0], async_scheduling=True)
    plain = LLM(tiny, **CPU | {"num_speculative_tokens": None})
    assert llm.generate(PROMPTS, params) == plain.generate(PROMPTS, params)
    drafts.check(eagle[1])
    assert llm.stats()["num_overlapped_steps"] > 0.5 * llm.stats()["num_steps"]


@pytest.mark.long
def test_a_head_goes_on_from_a_prefix_on_disk(tiny, eagle, tmp_path, drafts):
    counts = []
    for head in ("none", eagle[0], eagle[0]):
        llm = LLM(tiny, **EXACT, block_size=4, speculative_model=head, prefix_cache_dir=tmp_path)
        counts.append(llm.generate(STEM[:17], HOT)[0].num_cached_tokens)
    assert counts == [0, 0, 16]  # blocks without the head's part are of no use to it
    drafts.check(eagle[1])


def test_a_prompt_may_part_from_cached_blocks_right_at_their_end(tiny, eagle, drafts):
    llm = LLM(tiny, **CPU, speculative_model=eagle[0])
    [first] = llm.generate(STEM[:10], HOT)
    whole = STEM[:10] + first.outputs[0].token_ids
    for end in (8, 20):  # within the prompt, and within accepted drafts
        [result] = llm.generate([*whole[:end], 5], replace(HOT, max_tokens=5))
        assert result.num_cached_tokens == end
    drafts.check(eagle[1])


def test_a_head_follows_the_penalties_and_the_grammar_that_the_host_knows(tiny, eagle, drafts):
    llm = LLM(tiny, **CPU, speculative_model=eagle[0])
    token_id = int(eagle[1].weights["t2d"].nonzero()[9])
    llm.generate(PROMPTS[1], SamplingParams(temperature=0, logit_bias={token_id: 100}, max_tokens=13))
    assert llm.stats()["num_accepted_tokens"] == llm.stats()["num_draft_tokens"] == 9
    drafts.clear()
    llm.generate(
        PROMPTS[1], replace(HOT, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="[A-Z]{9}"))
    )
    assert all(llm.get_tokenizer().decode(seen.chunk.draft[:1]).isupper() for seen in drafts) and drafts


@pytest.mark.long
def test_a_head_reads_the_hidden_states_of_each_requests_adapter(tiny, eagle, tmp_path, drafts):
    merged = write_lora(tmp_path / "lora", tiny, targets=(*PROJECTIONS, "lm_head"))
    oracles = {False: eagle[1], True: write_eagle3(tmp_path / "head", merged, [0, 1], **{TAPS: [0, 1]})}
    adapters = [None, LoRARequest("lora", 1, tmp_path / "lora")]
    llms = [LLM(tiny, **EXACT, enable_lora=True, speculative_model=head) for head in (eagle[0], "none")]
    got, expected = (
        tokens_of(llm.generate([STEM] * 2, replace(HOT, temperature=1), lora_request=adapters)) for llm in llms
    )
    assert got == expected and got[0] != got[1]
    assert drafts.errors(lambda request: oracles[bool(request.adapter)]).max() < 2e-4


@pytest.mark.long
def test_an_mtp_layer_sees_images_and_their_positions(tmp_path, drafts):
    seeing = vision.write_vision(tmp_path / "seeing", "qwen3.5")
    model, chat = vision.oracle(seeing), vision.question("See ", vision.picture(0), " well")
    text = model.config.text_config.to_dict() | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    donor = write_family(
        tmp_path / "donor", "qwen3.5", seed=1, **{key: text[key] for key in text.keys() - {"model_type", "dtype"}}
    )
    mtp = add_mtp(folder := copy_of(seeing, tmp_path / "model"), donor, model)
    inputs, seen = vision.oracle_inputs(seeing, "qwen3.5", chat), {}

    @torch.no_grad()
    def with_images(token_ids, draft):
        def run(ids):
            added = len(ids) - inputs["input_ids"].shape[1]
            kinds = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, added))
            own = {**inputs, "mm_token_type_ids": kinds, "input_ids": torch.tensor([ids]), "attention_mask": None}
            with model.model.language_model.register_forward_pre_hook(
                lambda *call: seen.update(call[2]), with_kwargs=True
            ):
                return model.model(**own, use_cache=False).last_hidden_state[0]

        features, logits = run([*token_ids, *draft])[: len(token_ids) - 1], []
        for end in range(len(token_ids), len(token_ids) + len(draft)):
            embedded, positions = seen["inputs_embeds"][0, 1:end], seen["position_ids"][..., 1:end]
            scores, following = mtp.through_layers(embedded, features, position_ids=positions)
            features = torch.cat([features, following[-1:]])
            logits.append(scores[-1])
        return torch.stack(logits)

    for overlaps in (False, True):
        LLM(folder, **CPU, speculative_model="mtp", max_num_batched_tokens=7, async_scheduling=overlaps).chat(chat, HOT)
    drafts.check(with_images)


@pytest.mark.long
@pytest.mark.parametrize("name", ["eagle", "qwen3.5"])
def test_padded_steps_on_triton(tiny, eagle, with_mtp, drafts, name):
    folder, head, oracle = (tiny, *eagle) if name == "eagle" else (with_mtp(name)[0], "mtp", with_mtp(name)[1])
    options = {"backend": "triton", "num_blocks": 8, "max_num_seqs": 2, "num_speculative_tokens": 2}
    options["async_scheduling"] = name == "eagle"
    llm, params = LLM(folder, **EXACT | options, speculative_model=head), replace(HOT, max_tokens=7)
    expected = LLM(folder, **EXACT, speculative_model="none").generate(PROMPTS[1], params)
    assert tokens_of(llm.generate(PROMPTS[1], params)) == tokens_of(expected)
    drafts.check(oracle)
    assert llm.stats()["num_padded_rows"] and llm.stats()["num_accepted_tokens"]


@pytest.mark.long
@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="watches the interpreter's launches")
def test_starting_launches_and_captures_all_that_drafting_needs(tiny, eagle, monkeypatch):
    """No kernel runs. A request then launches none that starting did not, and captures no graph."""
    options = {"backend": "triton", "num_blocks": 8, "max_num_seqs": 2, "max_num_batched_tokens": 16}
    llm, launched = LLM(tiny, **EXACT | options, speculative_model=eagle[0], max_model_len=32), set()
    runner = llm._engine._runner
    replace_launches(monkeypatch, lambda launch, *_, **__: launched.add(launch.fn.__name__))
    monkeypatch.setattr(type(llm._engine.backend), "sample", lambda _, logits, __: torch.full((len(logits),), 5))
    monkeypatch.setattr(type(llm._engine.backend), "log_sum_exp", lambda _, logits: logits.zero_()[:, 0])
    with torch.no_grad():
        for step in warm_up.every_step(runner).values():
            step()
    warm_up.run_largest_steps(runner, llm._engine.info.limits)
    warm_up.capture_graphs(runner)
    caches = [owner.graphs for owner in (*runner.forwards, *runner.samplers)]
    before = {*launched}, [len(graphs._by_shape) for graphs in caches]
    llm.generate(PROMPTS, replace(HOT, top_p=0.9, logprobs=1, presence_penalty=1))
    assert (launched, [len(graphs._by_shape) for graphs in caches]) == before
    assert llm.stats()["num_accepted_tokens"] and all(graphs.num_replays for graphs in caches)


def test_the_memory_plan_counts_all_that_the_cache_holds(tiny, eagle):
    engine = LLM(tiny, **CPU, speculative_model=eagle[0], kv_cache_memory="1MB")._engine
    block_bytes = sum(tensor[0].nbytes for tensor in engine._runner.cache.tensors[0])
    assert 10**6 - block_bytes < engine.memory.cache_bytes == engine.info.limits.num_blocks * block_bytes <= 10**6


def test_drafts_are_as_long_as_pays_and_keep_probing():
    proposer, chunk = HeadProposer(4, costs_of(0.02, 0.001, 0.001)), chunk_of([1])

    def lengths_after(num_right, batch_size=1):
        for _ in range(60):
            choices = [Choice(5 if depth < num_right else 9, 0.0) for depth in range(4)]
            proposer.observe(chunk_of([1], draft=[5] * 4), choices)
        lengths = [proposer.propose([chunk] * batch_size, batch_size)[0][0] for _ in range(33)]
        return sorted(lengths[1:])

    assert lengths_after(4) == [0] + [4] * 31
    assert lengths_after(2) == [0] + [2] * 30 + [3]
    assert lengths_after(0) == [0] * 30 + [1] * 2
    assert lengths_after(0, batch_size=400) == [0] * 32
    assert HeadProposer(4, CostModel()).propose([chunk], 1) == [(4, ())]
