"""A child's entry point. Arguments come pickled on standard input, and events leave as lines of JSON."""

import ctypes
import importlib
import json
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable

from nybble.app.console import set_up_console
from nybble.app.hosting.worker import PR_SET_PDEATHSIG
from nybble.errors import NybbleError

Tell = Callable[..., None]


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent decides
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    set_up_console()
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not pass for an event
    arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()

    def tell(**event: object) -> None:
        print(json.dumps(event), file=events, flush=True)

    try:
        importlib.import_module(f"nybble.app.ui.work.{sys.argv[1]}").run(tell, *arguments)
    except NybbleError as error:
        tell(error=str(error))
    os._exit(0)  # taking torch down in good order would cost a second


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    main()
