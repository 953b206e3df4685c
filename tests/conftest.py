import os

import torch
from hypothesis import settings

# Triton picks its mode when a kernel is defined. Tests that compile for a card run in a process of their own.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
