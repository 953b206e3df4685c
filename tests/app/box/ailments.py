"""Checks for the doctor's child process, in a module that is quick to import."""

import os
import signal
import time

from nybble.app.doctor.check import Finding


def healthy(setup):
    return Finding("ok", "It is sound.")


def raises(setup):
    raise ImportError("libcuda.so is\nmissing")


def crashes(setup):
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(setup):
    time.sleep(600)
