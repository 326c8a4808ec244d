"""Failures that are reported as one plain message, with no traceback."""

import signal

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Failure(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1


class InputError(Failure):
    """A mistake in the input or config. The message gives the place and the remedy."""

    exit_status = 2


class DamagedError(Failure):
    """A stored file is missing or differs from what its marker recorded."""


class Stopped(BaseException):
    """A signal ended the job, and the same command resumes it. Like KeyboardInterrupt, it passes `except Exception`."""

    exit_status = 75


def describe_exit(who: str, status: int) -> str:
    if status >= 0:
        return f"{who} exited with status {status}."
    hint = " That often means that memory ran out." if -status == signal.SIGKILL else ""
    return f"{who} was killed by signal {-status} ({signal.strsignal(-status)}).{hint}"
