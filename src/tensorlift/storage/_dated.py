"""List the files of a range of hours, in folders named for their time."""

from __future__ import annotations

import contextlib
import errno
import re
import warnings
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta

from tensorlift._errors import InputError
from tensorlift.storage._files import is_dir
from tensorlift.storage._listing import list_files
from tensorlift.storage._parallel import PARALLELISM, each
from tensorlift.storage._paths import PathLike, file_error, join, normalize

_Moment = str | date | datetime
# What Hadoop and Spark keep beside the data: _SUCCESS, _temporary/ and .part-0.crc.
_NOT_DATA = re.compile(r"(^|/)(\.|_[^/=]*(/|$))")
_MAX_STEPS = 1_000_000


class MissingPartitionsWarning(UserWarning):
    """Some partitions of a range hold no file. `partitions` has their paths.

    warnings.simplefilter("error", storage.MissingPartitionsWarning)  # Refuse a gap.
    """

    partitions: tuple[str, ...] = ()


def list_dated_files(
    base: PathLike,
    start: _Moment | None = None,
    end: _Moment | None = None,
    *,
    format: str = "%Y/%m/%d/%H",
    extension: str | Iterable[str] | None = None,
    step: float = 1,
    parallelism: int = PARALLELISM,
) -> list[str]:
    """The sorted paths of the files in the partitions from `start` to `end`, both included.

    A partition is the folder `base/format`, for every `step` hours. Strings are in `format` or
    ISO 8601, a date is its whole day, and a time with a zone is taken in UTC. With no `end` the
    range is `start` alone, and with no `start` the files are those of `base` itself.

    Partitions with no file give a `MissingPartitionsWarning`, and no file at all is a
    `FileNotFoundError`.

        storage.list_dated_files("hdfs:///logs", "2024/02/28/22", "2024/03/01/03", extension="gz")
    """
    if start is None:
        if end is not None:
            raise InputError(f"The range ends at {end} and has no start. Give one.")
        folders = [normalize(base)]
    else:
        names = _partitions(start, start if end is None else end, format, step)
        folders = [join(base, name) for name in names]
    endings = [extension] if isinstance(extension, str) else list(extension or ())
    endings = list(filter(None, endings))

    def look(folder: str) -> list[str]:
        try:
            names = list_files(folder, extension=endings)
        except (FileNotFoundError, NotADirectoryError):
            if is_dir(folder):
                raise  # The partition is there, and something in it went while it was listed.
            return []
        return [join(folder, name) for name in names if not _NOT_DATA.search(name)]

    found = dict(zip(folders, each(look, folders, parallelism), strict=True))
    missing = [folder for folder, files in found.items() if not files]
    what = f"No {' or '.join(endings)} file" if endings else "No file"
    if len(missing) == len(folders):
        raise file_error(
            errno.ENOENT,
            base,
            f"{what} in {_some(missing)}. Check the range, the format and the extension",
        )
    if missing:
        warning = MissingPartitionsWarning(
            f"{what} in {len(missing)} of {len(folders)} partitions: {_some(missing)}"
        )
        warning.partitions = tuple(missing)
        warnings.warn(warning, stacklevel=2)
    return sorted({file for files in found.values() for file in files})


def _partitions(start: _Moment, end: _Moment, format: str, step: float) -> list[str]:
    first, last = _parse(start, format, time.min), _parse(end, format, time.max)
    if last < first:
        raise InputError(f"The range ends at {end}, before it starts at {start}. Swap them.")
    if not step > 0:
        raise InputError(f"step is {step}. It must be a positive number of hours.")
    stride = timedelta(hours=step)
    if last - first >= stride * _MAX_STEPS:
        raise InputError(f"{start} to {end} is over {_MAX_STEPS:,} steps. Check the years.")
    count = (last - first) // stride + 1
    names = [(first + stride * index).strftime(format) for index in range(count)]
    # From 10:30 to 12:10, the step to 12:30 passes the end and is still in its partition.
    if (first + stride * count).strftime(format) == last.strftime(format):
        names.append(last.strftime(format))
    return list(dict.fromkeys(names))


def _parse(given: _Moment, format: str, time_of_day: time) -> datetime:
    moment = _parse_text(given.strip(), format) if isinstance(given, str) else given
    if isinstance(moment, datetime):
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    if isinstance(moment, date):
        return datetime.combine(moment, time_of_day)
    raise InputError(f"{given!r} is no time. Give a string, a date or a datetime.")


def _parse_text(text: str, format: str) -> date:
    with contextlib.suppress(ValueError, re.error):
        return datetime.strptime(text.rstrip("/"), format.rstrip("/"))
    for parse in (date.fromisoformat, datetime.fromisoformat):
        with contextlib.suppress(ValueError):
            return parse(text.replace("/", "-"))
    example = datetime(2024, 12, 31, 23)
    raise InputError(
        f"Cannot read {text!r} as a time. Write it like {example.strftime(format)!r}, "
        f"'2024-12-31' or '{example.isoformat(timespec='minutes')}'."
    )


def _some(folders: Sequence[str]) -> str:
    if len(folders) > 5:
        folders = [*folders[:3], f"{len(folders) - 4} more", folders[-1]]
    return ", ".join(folders)
