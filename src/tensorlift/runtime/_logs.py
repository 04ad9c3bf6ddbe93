"""One level and one format for the logs of Python, absl and TensorFlow's C++."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import subprocess
import sys

from tensorlift.runtime import _log_filter

_CPP_LEVELS = {logging.WARNING: "1", logging.ERROR: "2", logging.CRITICAL: "3"}
_filter: subprocess.Popen[bytes] | None = None
_handler: logging.Handler | None = None


def unify(level: int) -> None:
    """Handlers that write elsewhere than the terminal are left alone."""
    global _handler
    if "tensorflow" not in sys.modules:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = _CPP_LEVELS.get(level, "0")
    _filter_cpp(level)
    root = logging.getLogger()
    for logger in (root, logging.getLogger("tensorflow"), logging.getLogger("absl")):
        logger.setLevel(level)
        for handler in list(logger.handlers):
            if handler is _handler or _is_terminal(handler):
                logger.removeHandler(handler)
    _handler = logging.StreamHandler(sys.stderr)
    _handler.setFormatter(logging.Formatter(_log_filter.FORMAT))
    root.addHandler(_handler)


def _is_terminal(handler: logging.Handler) -> bool:
    stream = getattr(getattr(handler, "python_handler", handler), "stream", None)  # absl wraps one.
    return stream is not None and stream in (sys.stderr, sys.stdout, sys.__stderr__)


def _filter_cpp(level: int) -> None:
    """Send descriptor 2 through a process that rewrites C++'s lines.

    A thread could not do it: C++ may log while it holds Python's lock, and the last words before a
    crash would be lost.
    """
    global _filter
    if _filter is None:
        sys.stderr.flush()
        original = os.dup(2)
        command = [sys.executable, "-I", "-S", _log_filter.__file__]
        _filter = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=original)
        assert _filter.stdin
        if sys.stderr is sys.__stderr__:  # Python's own output keeps the terminal.
            encoding = sys.stderr.encoding
            sys.stderr = os.fdopen(os.dup(original), "w", 1, encoding, "backslashreplace")
        os.dup2(_filter.stdin.fileno(), 2)
        _filter.stdin.close()
        atexit.register(_end_filter, _filter, original)
    os.write(2, b"%s%d\n" % (_log_filter.LEVEL, level))


def _end_filter(process: subprocess.Popen[bytes], original: int) -> None:
    os.dup2(original, 2)
    with contextlib.suppress(subprocess.TimeoutExpired):  # A child of ours still has the pipe.
        process.wait(1)
