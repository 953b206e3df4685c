"""`nybble`, with a model that recites. Each prompt goes to the log, with its answer.

Usage: python -m tests.clients.scripted SCRIPT LOG serve ...
"""

import json
import sys
from pathlib import Path

from nybble.app.cli.main import main
from nybble.app.hosting.model_manager import ModelManager
from nybble.engine.outputs import Choice, Update

GIST = "Some of the notes have been read."
SUMMARY = f"<summary>{GIST}</summary>"


def recite(steps, log):
    async def generate(manager, model, jobs):
        tokenizer, [job] = model.tokenizer, jobs
        prompt = tokenizer.decode(job.prompt, skip_special_tokens=False)
        newest = prompt.rpartition("<|im_start|>user")[2]
        wants_summary = "summary" in newest and GIST not in newest and len(steps) < total
        text = SUMMARY if wants_summary or "<tools>" not in prompt else steps.pop(0)
        with log.open("a") as file:
            print(json.dumps({"prompt": prompt, "num_tokens": len(job.prompt), "answer": text}), file=file)
        tokens = tokenizer.encode(text, False)
        yield [(0, Update(0, 0, [Choice(token, 0.0)], tokenizer.decode([token], False))) for token in tokens]
        yield [(0, Update(0, 0, [], "", "stop", is_last=True))]

    total = len(steps)
    return generate


if __name__ == "__main__":
    script, log = Path(sys.argv.pop(1)), Path(sys.argv.pop(1))
    ModelManager.generate = recite(json.loads(script.read_text()), log)
    main()
