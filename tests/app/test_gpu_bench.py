import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from nybble.app.bench.gpu.report import BenchReport, publish, run_tasks
from nybble.errors import EngineError, OptionError
from tests.app.test_commands import invoke

pytest.importorskip("triton")

WITHOUT_WEB_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(["aiohttp", "fastapi", "gradio", "matplotlib", "pydantic", "starlette", "uvicorn"]))
from nybble.app.cli.main import main
main()
"""


def report_of(tmp_path, *options):
    command = [sys.executable, "-c", WITHOUT_WEB_PACKAGES, "bench", "gpu", *options, "--out", tmp_path]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stdout + done.stderr
    sections = json.loads((tmp_path / "report.json").read_text())["sections"]
    assert all(f"## {section['title']}\n" in (tmp_path / "report.md").read_text() for section in sections)
    return [section["rows"] for section in sections]


@pytest.mark.long
def test_the_smoke_run_checks_everything_and_gives_no_speed(tmp_path):
    [machine], engine, kernels, others, *timings = report_of(tmp_path, "--smoke")
    assert "interpreter" in machine["kernels"] and len(kernels) > 30 and len(engine) == 4 and len(others) > 15
    rows = [row for section in timings for row in section]
    assert len(timings) == 12 and not any(row.get("fault") or row.get("skipped") for row in rows)
    speeds = {value for row in rows for key, value in row.items() if key.endswith(("_us", "_ms", "_per_s", "seconds"))}
    assert speeds == {None}
    assert {"a whole layer in int4", "a whole layer in q4_k"} < {row.get("weight") for row in rows}
    assert {"latent_attention", "mamba", "short_conv", "route", "add_lora"} < {row.get("op") for row in rows}


def rows_then_an_error():
    yield {"row": 1}
    raise ValueError("no luck")


@pytest.mark.long
def test_rows_are_kept_as_they_come_and_a_failed_section_stops_no_other(tmp_path):
    tasks = {"Raises": rows_then_an_error, "Dies": os.abort, "Works": partial(list, [{"row": 2}])}
    run_tasks(tasks, report := BenchReport(tmp_path))
    assert [section["rows"] for section in json.loads((tmp_path / "report.json").read_text())["sections"]] == [
        [{"row": 1}, {"fault": "Its process stopped, with ValueError: no luck"}],
        [{"fault": "Its process stopped, with signal 6 (Aborted)"}],
        [{"row": 2}],
    ]
    with pytest.raises(EngineError, match="2 of the checks failed"):
        report.finish()


@pytest.mark.slow
def test_compile_only_lists_every_kernel_of_a_step(tmp_path):
    [rows] = report_of(tmp_path, "--compile-only", "--target", "sm_90", "--shape", "1b")
    assert {"linear", "decode", "prefill", "add_norm", "search", "copy_blocks"} < {row["kernel"] for row in rows}
    assert all(0 < row["registers"] <= 255 for row in rows)


def test_a_failed_check_is_reported_and_is_an_error(tmp_path):
    with pytest.raises(EngineError, match=r"1 of the checks failed.*'Kernels': norm differs"):
        publish([("Kernels", [{"check": "rope", "fault": None}, {"check": "norm", "fault": "differs"}])], tmp_path)
    assert "| norm | differs |" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpu --smoke --compile-only", "not both"),
        ("gpu --target sm_90", "Add that option"),
        ("gpu --compile-only --target sm_75", "one of sm_80.*not 'sm_75'"),
        ("gpu --only speed", "one of engine.*not 'speed'"),
        ("gpu --weights q4_k_m", "one of int4.*q4_k, q6_k.*not 'q4_k_m'"),
        ("gpu --weights q4_k --only streams", "Add --only linear"),
        ("kernels --quantization int4", "needs a model"),
        *[
            (command, "needs a GPU.*--compile-only")
            for command in ("gpu", "kernels --tune")
            if not torch.cuda.is_available()
        ],
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(OptionError, match=message):
        invoke("bench", *arguments.split())
