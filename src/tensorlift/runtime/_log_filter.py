"""A program that gives C++'s log lines Python's format, and passes all else on unchanged."""

import logging
import os
import re
import signal
import sys

FORMAT = "%(asctime)s %(levelname)s %(name)s %(filename)s:%(lineno)d] %(message)s"
LEVEL = b"\0level "  # Begins a line that sets the least level to show.

_SEVERITIES = {b"I": "INFO", b"W": "WARNING", b"E": "ERROR", b"F": "CRITICAL"}
# absl's prefix, then that of TensorFlow's own older logger.
_LINE = re.compile(
    rb"(?:([IWEF])\d{4} [\d:.]+ +\d+|[\d-]{10} [\d:.]+: ([IWEF])) (\S+):(\d+)\] (.*)"
)
_NOISE = b"WARNING: All log messages before absl::InitializeLog()"


def rewrite(line: bytes, least: int) -> bytes:
    if not (match := _LINE.match(line)):
        return b"" if line.startswith(_NOISE) else line
    level = logging.getLevelNamesMapping()[_SEVERITIES[match[1] or match[2]]]
    path, number, message = (part.decode(errors="replace") for part in match.groups()[2:])
    record = logging.LogRecord("tensorflow", level, path, int(number), message, None, None)
    return f"{logging.Formatter(FORMAT).format(record)}\n".encode() if level >= least else b""


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # It ends when the last writer does.
        signal.signal(number, signal.SIG_IGN)
    least = 0
    while chunk := os.read(0, 1 << 20):
        for line in chunk.splitlines(keepends=True):
            text, _, level = line.partition(LEVEL)
            least = int(level) if level.strip().isdigit() else least
            sys.stdout.buffer.write(rewrite(text, least))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
