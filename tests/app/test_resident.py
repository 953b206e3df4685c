"""Several models in one server: which are loaded, and who waits for whom."""

import asyncio
from types import SimpleNamespace

import pytest

from nybble import OptionError
from nybble.app.hosting import hosted
from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.app.hosting.model_manager import ModelManager
from nybble.engine.machine import Memory
from nybble.engine.neighbours import PROCESS_BYTES, Neighbour, NoRoomError, memory_beside
from nybble.engine.options import EngineOptions
from nybble.errors import EngineError
from tests.app.serving import running_server, wait_for
from tests.tiny import oracle_greedy, write_tiny

SIZES = {"chat": 6, "embed": 1, "rerank": 1, "coder": 3, "large": 9, "damaged": 9}
CAPACITY = 10
# Python runs this as each process starts. The machine then has room for two engines.
SMALL_MACHINE = f"""
import psutil, types
def virtual_memory():
    me = psutil.Process()
    taken = sum(other.memory_info().rss for other in me.parent().children() if other != me)
    return types.SimpleNamespace(total={2 * PROCESS_BYTES}, available={2 * PROCESS_BYTES} - taken)
psutil.virtual_memory = virtual_memory
"""


@pytest.fixture
def box(monkeypatch):
    """A manager whose engines are only sizes. A load waits while its model has a gate that is not set."""
    box = SimpleNamespace(loads=[], gates={}, engines={})

    class Engine:
        def __init__(self, name, _):
            self.name, self.failure, self.stats = name, None, dict.fromkeys(hosted.COUNTERS, 1)
            box.engines[name] = self

        async def wait_until_ready(self, make_room, _, on_failure):
            self.on_failure, others = on_failure, await make_room(False)
            while sum(other.planned_bytes for other in others.loaded) + SIZES[self.name] > CAPACITY:
                others = await make_room(True)
            box.loads.append(self.name)
            if self.name in box.gates:
                await box.gates[self.name].wait()
            if self.name == "damaged":
                raise OptionError("It is damaged.")

        def as_neighbour(self):
            return Neighbour(SIZES[self.name], 0, True)

        def kill(self, reason):
            self.failure = self.failure or reason

        stop = kill

        def wait_for_exit(self):
            pass

    def served(entry, *_):
        info = SimpleNamespace(generates=entry.name not in ("embed", "rerank"))
        return SimpleNamespace(entry=entry, name=entry.name, info=info, families=(), adapters={})

    async def ask(*names):
        for name in names:
            async with box.manager.use(name) as model:
                assert name in (None, model.name) and not box.engines[model.name].failure

    def run(scenario, **settings):
        async def main():
            catalog = Catalog(ModelEntry("chat", "chat", EngineOptions()), None, list(SIZES)[1:])
            box.manager = ModelManager(catalog, **settings)
            async with asyncio.timeout(60):
                await box.manager.start()
                await scenario()

        asyncio.run(main())

    monkeypatch.setattr(hosted, "EngineProcess", Engine)
    monkeypatch.setattr(hosted, "ServedModel", served)
    monkeypatch.setattr(hosted, "tokenizer_of", lambda _: None)
    monkeypatch.setattr(hosted, "file_stamps", lambda _: [])
    box.ask, box.run = ask, run
    box.loaded = lambda: {each.entry.name for each in box.manager.loaded()}
    return box


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_a_rag_loop_loads_each_model_once_and_the_chat_model_stays_current(box):
    async def scenario():
        await box.ask(*["embed", "rerank", None] * 3, "embed")
        assert box.loads == ["chat", "embed", "rerank"] and box.manager.entry.name == "chat"

    box.run(scenario)


def test_the_least_recently_used_make_room_and_no_more_than_must(box):
    async def scenario():
        await box.ask("embed", "rerank", "chat", "embed", "coder")
        assert box.loaded() == {"chat", "embed", "coder"} and box.manager.entry.name == "coder"
        await box.ask("embed", "large")
        assert box.loaded() == {"embed", "large"}
        await box.ask("chat")
        counts = {stats["model"]: stats["num_prompt_tokens"] for stats in box.manager.all_stats()}
        assert counts == {"chat": 2, "embed": 1, "rerank": 1, "coder": 1, "large": 1}

    box.run(scenario)


def test_max_loaded_models_holds_where_more_would_fit(box):
    async def scenario():
        await box.ask("embed", "chat", "rerank")
        assert box.loaded() == {"chat", "rerank"}

    box.run(scenario, max_loaded_models=2)


def test_a_loaded_model_answers_while_another_loads_once_for_all_who_wait(box):
    async def scenario():
        box.gates["embed"] = asyncio.Event()
        waiting = [asyncio.create_task(box.ask("embed")) for _ in range(3)]
        await until(lambda: "embed" in box.loads)
        waiting.pop(0).cancel()
        await box.ask("chat")
        box.gates["embed"].set()
        await asyncio.gather(*waiting)
        assert box.loads == ["chat", "embed"]

    box.run(scenario)


def test_all_who_wait_for_a_model_are_served_before_a_later_load_unloads_it(box):
    async def scenario():
        box.gates["coder"] = asyncio.Event()
        waiting = [asyncio.create_task(box.ask(name)) for name in ("coder", "large", "coder", "coder")]
        await until(lambda: "coder" in box.loads)
        box.gates["coder"].set()
        await asyncio.gather(*waiting)
        assert box.loads == ["chat", "coder", "large"]

    box.run(scenario)


def test_an_idle_model_goes_before_a_busy_one_which_finishes_and_cannot_starve_the_newcomer(box):
    async def scenario():
        async with box.manager.use("chat"):
            await box.ask("coder")
            large = asyncio.create_task(box.ask("large"))
            await until(lambda: not box.manager.hosted(first).serves(first))
            later = asyncio.create_task(box.ask("chat"))
            assert box.loaded() == {"chat"} and not box.engines["chat"].failure
        await asyncio.gather(large, later)
        assert box.loads == ["chat", "coder", "large", "chat"]

    first = ModelEntry("chat", "chat", EngineOptions())
    box.run(scenario)


def test_the_current_model_comes_back_after_a_load_that_failed(box):
    async def scenario():
        with pytest.raises(EngineError, match=r"damaged did not load\. It is damaged"):
            await box.ask("damaged")
        assert box.loaded() == {"chat"} and box.manager.problem is None

    box.run(scenario)


def test_a_crash_of_another_model_leaves_the_server_healthy(box):
    async def scenario():
        await box.ask("embed")
        box.engines["embed"].kill("It died.")
        box.engines["embed"].on_failure()
        assert box.loaded() == {"chat"} and box.manager.problem is None
        await until(lambda: box.manager.served(box.manager.entry_named("embed")) is None)
        await box.ask("chat", "embed")
        assert box.loads == ["chat", "embed", "embed"] and box.manager.all_stats()[1]["num_restarts"] == 1

    box.run(scenario)


def test_each_model_idles_out_by_its_own_clock(box):
    async def scenario():
        await box.ask("embed")
        box.manager.hosted(box.manager.entry_named("embed")).keep_alive_s = 0
        await until(lambda: box.loaded() == {"chat"})
        assert box.engines["embed"].failure and not box.engines["chat"].failure

    box.run(scenario)


def context_in(memory):
    """Of a model with 100 bytes of weights, a byte a token, and a context of 500."""
    if memory.free_bytes <= 100:
        raise OptionError("The weights do not fit.")
    return min(memory.free_bytes - 100, 500)


@pytest.mark.parametrize(
    ("free", "neighbour", "is_context_given", "left"),
    [
        (700, Neighbour(300, 0, True), False, 700),
        (700, Neighbour(400, 100, True), False, 600),
        (700, Neighbour(450, 150, True), False, None),
        (700, Neighbour(450, 150, False), False, 550),
        (700, Neighbour(450, 150, False), True, None),
        (300, Neighbour(700, 0, False), False, None),
        (50, Neighbour(950, 0, False), False, None),
        (700, Neighbour(300, 300, False, is_loaded=False), False, 400),
        (700, Neighbour(400, 400, False, is_loaded=False), False, 700),
    ],
)
def test_a_model_gives_up_context_only_for_those_that_embed_or_rerank(free, neighbour, is_context_given, left):
    arguments = [neighbour], Memory(1000, free), context_in, is_context_given
    if left:
        assert memory_beside(*arguments) == Memory(1000, left)
    else:
        with pytest.raises(NoRoomError):
            memory_beside(*arguments)


def test_a_long_context_shrinks_to_less_than_half_so_that_a_rag_loop_never_reloads():
    memory, embedder = Memory(200_000, 20_000), Neighbour(110_000, 0, False)
    assert memory_beside([embedder], memory, lambda memory: memory.free_bytes, False) == memory


def test_nothing_is_unloaded_for_a_model_that_would_not_fit_alone():
    with pytest.raises(OptionError, match="weights do not fit"):
        memory_beside([Neighbour(40, 0, True)], Memory(90, 50), context_in, False)


@pytest.mark.long
def test_real_engines_share_a_machine_that_has_room_for_two(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SMALL_MACHINE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    folders = {
        name: write_tiny(tmp_path / "models" / name, seed=seed, tokenizer=False) for seed, name in enumerate("abc")
    }
    expected = {name: oracle_greedy(folder, [[5, 6]], 8)[0] for name, folder in folders.items()}

    def ask(names):
        for name in names:
            body = {"model": name, "prompt": [5, 6], "temperature": 0, "max_tokens": 8, "prompt_logprobs": 0}
            assert server.http.post("/v1/completions", json=body).json()["choices"][0]["token_ids"] == expected[name]
        return running()

    def running():
        return [model["name"] for model in server.http.get("/api/ps").json()["models"]]

    with running_server(folders["a"], tmp_path, "--no-ui", "--served-model-name", "a") as server:
        assert ask("ababa") == ["a:latest", "b:latest"] and "make room" not in server.log.read_text()
        assert ask("c") == ["c:latest", "a:latest"]
        assert "Unloading b to make room for c." in server.log.read_text()
        for name, count in {"a": 3, "b": 2, "c": 1}.items():
            assert server.metric("vllm:generation_tokens_total", model_name=name) == 8 * count
        server.http.post("/api/generate", json={"model": "a", "keep_alive": 0})
        wait_for(lambda: running() == ["c:latest"])
