"""`nybble quantize`, with its progress as events."""

import os
from dataclasses import asdict

from nybble.app.quantize.job import Job
from nybble.app.quantize.run import quantize
from nybble.app.ui.work.main import Tell

NICENESS = 10  # whoever chats meanwhile comes first


def run(tell: Tell, job: Job) -> None:
    os.nice(NICENESS)
    quantize(job, lambda progress: tell(**asdict(progress)))
