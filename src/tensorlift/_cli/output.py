"""Results on standard output, progress and errors on standard error, and the exit code."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, TypeVar

import typer
from rich.console import Console, RenderableType
from rich.text import Text

from tensorlift._errors import InputError, PeerError, PlacementError, VerificationError
from tensorlift._records.base import Record
from tensorlift._report.text import plain

CHECK_FAILED, BAD_INPUT, OUR_FAULT = 1, 2, 70
_Result = TypeVar("_Result", bound=Record)
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show tracebacks and TensorFlow's own log.")]


def run(
    job: Callable[[Callable[[str], None]], _Result],
    view: Callable[[_Result], Iterable[RenderableType]],
    *,
    as_json: bool,
    debug: bool,
    spinner: bool = True,
) -> _Result:
    """Run `job`, which is handed a function to report its progress to, and print its result."""
    if debug:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0")
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "info")
    errors = Console(stderr=True)
    try:
        with _stdout_to_stderr(), _clean_up_on_signals(), _progress(errors, spinner) as progress:
            result = job(progress)
    except Exception as error:
        message, code = _explain(error)
        if debug:
            for line in "".join(traceback.format_exception(error)).splitlines():
                errors.print(plain(line), soft_wrap=True)
        errors.print(plain(f"Error: {message}", "red"), soft_wrap=True)
        if as_json:
            print(json.dumps({"error": message, "exit_code": code}))
        raise typer.Exit(code) from error
    if as_json:
        print(json.dumps(result.to_dict(), indent=1))
    else:
        console = Console()
        for part in view(result):
            console.print(part, soft_wrap=isinstance(part, Text))  # A command must stay one line.
    return result


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, VerificationError | PlacementError | PeerError):
        return str(error), CHECK_FAILED
    if isinstance(error, InputError):
        return str(error), BAD_INPUT
    if isinstance(error, MemoryError):
        return "Out of memory. Try smaller batches, fewer samples or a larger machine.", BAD_INPUT
    if isinstance(error, OSError):
        where = f": {error.filename}" if error.filename else ""
        remedy = "Check the path, its permissions and the free space there and in TMPDIR."
        return f"{error.strerror or error}{where}. Nothing was published. {remedy}", BAD_INPUT
    return f"{error!r}. This is a fault in tensorlift; --debug shows where.", OUR_FAULT


@contextlib.contextmanager
def _progress(console: Console, spinner: bool) -> Iterator[Callable[[str], None]]:
    """A line for each step, and on a terminal a spinner on the one in hand."""
    if not (spinner and console.is_terminal):
        yield lambda step: console.print(plain(step), soft_wrap=True)
        return
    with console.status("Starting") as status:
        yield lambda step: status.update(plain(step))


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """A model may print, from Python or from C++, and standard output is for the result alone."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


@contextlib.contextmanager
def _clean_up_on_signals() -> Iterator[None]:
    """Unwind as after Ctrl-C. A signal that is ignored, as under nohup, stays ignored."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    with contextlib.ExitStack() as stack:
        for number in {signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
            if signal.getsignal(number) is not signal.SIG_IGN:
                previous = signal.signal(number, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, number, previous)
        yield
