"""The folder beside the output in which finished chunks wait.

Each part appears whole or not at all, under a name that says which chunk it is. So doing a chunk
twice does no harm, and a later run sees what is left to do. Object stores cannot append.
"""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tensorlift import storage
from tensorlift._errors import InputError

FORMAT_VERSION = 1
_JOB, _PUBLISHING = "job.json", "publishing"
_PART = re.compile(r"(\d+)-(\d+)(-last)?\.(\d+)\.(\d+)\.jsonl")


@dataclass(frozen=True, order=True)
class Part:
    group: int
    number: int
    last: bool
    records: int
    errors: int

    @property
    def name(self) -> str:
        place = f"{self.group:06d}-{self.number:06d}{'-last' * self.last}"
        return f"{place}.{self.records}.{self.errors}.jsonl"


def folder_for(output: str) -> str:
    return f"{output.rstrip('/')}.parts"


def check_output(output: str, overwrite: bool) -> None:
    if storage.is_dir(output) or output.endswith("/"):
        raise InputError(f"{output} is a folder. Give a file, such as results.jsonl, as --output.")
    ours = storage.exists(storage.join(folder_for(output), _PUBLISHING))
    if storage.exists(output) and not (overwrite or ours):
        raise InputError(f"{output} exists. Choose another --output, or pass --overwrite.")


class Parts:
    """Takes over what an earlier run of the same `job` has left.

    Attributes:
        done: By group and number.
    """

    def __init__(self, output: str, job: Mapping[str, Any], overwrite: bool) -> None:
        self._output, self._folder = output, folder_for(output)
        self.done: dict[tuple[int, int], Part] = {}
        listed = storage.list_dir(self._folder) if storage.exists(self._folder) else []
        names = [name for name in listed if not name.startswith(".")]
        for name in names:
            if found := _PART.fullmatch(name):
                group, number, last, records, errors = found.groups()
                part = Part(int(group), int(number), bool(last), int(records), int(errors))
                self.done[part.group, part.number] = part
            elif name not in (_JOB, _PUBLISHING):
                raise InputError(f"{self._folder} holds other files. Choose another --output.")
        self._job = {"format_version": FORMAT_VERSION, **job}
        earlier = self._earlier_job()
        if changed := [key for key, value in self._job.items() if earlier.get(key) != value]:
            if self.done and not overwrite:
                raise InputError(
                    f"{self._folder} holds the work of a run that differs in its {changed[0]}. "
                    "Repeat that run to finish it, or pass --overwrite to start again."
                )
            storage.remove(self._folder, missing_ok=True)
            self.done = {}

    def _earlier_job(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads(storage.read_bytes(storage.join(self._folder, _JOB))))
        return {}

    def is_whole(self, group: int) -> bool:
        number = 0
        while (part := self.done.get((group, number))) and not part.last:
            number += 1
        return part is not None

    def add(self, part: Part, lines: bytes) -> None:
        if not self.done:
            storage.write_json(storage.join(self._folder, _JOB), self._job)
        if (part.group, part.number) not in self.done:
            storage.write_bytes(storage.join(self._folder, part.name), lines)
            self.done[part.group, part.number] = part

    def errors(self) -> Iterator[str]:
        for part in sorted(part for part in self.done.values() if part.errors):
            for line in storage.read_bytes(storage.join(self._folder, part.name)).splitlines():
                if "error" in (record := json.loads(line)):
                    yield f"{record['source']}: {record['error']}"

    def publish(self) -> None:
        """Join the parts into the output, which appears whole or not at all."""
        storage.touch(storage.join(self._folder, _PUBLISHING))
        with storage.open_file(self._output, write=True) as output:
            for part in sorted(self.done.values()):
                with storage.open_file(storage.join(self._folder, part.name)) as file:
                    shutil.copyfileobj(file, output)
        storage.remove(self._folder)
