"""Errors that a user can act on. Each message names the cause and the fix, and is shown without a traceback."""


class NybbleError(Exception):
    """The base of every error that nybble raises on purpose."""


class CheckpointError(NybbleError):
    """A checkpoint is missing, damaged or of a kind that nybble cannot run."""


class UnsupportedError(CheckpointError):
    """A checkpoint is sound, and has an architecture or a variant of one that this code cannot run."""


class OptionError(NybbleError, ValueError):
    """An option is invalid, or cannot be met on this machine."""


class RequestError(NybbleError, ValueError):
    """A prompt or its settings were refused. `param` and `code` are the fields of OpenAI's error object."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class KernelError(NybbleError, RuntimeError):
    """A GPU kernel gives wrong results on this hardware."""


class EngineError(NybbleError, RuntimeError):
    """A request was accepted and could not be finished."""


class CrashError(EngineError):
    """A child process died. `exit_code` is negative for a signal, and None if an exception ended it."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code
