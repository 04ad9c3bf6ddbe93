"""Read the user's samples, telling the forms apart by their contents."""

from __future__ import annotations

import base64
import gzip
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np
from google.protobuf.message import DecodeError

from tensorlift import storage
from tensorlift._convert import tfrecord, warmup
from tensorlift._convert.requests import text
from tensorlift._errors import InputError
from tensorlift._graph.tensorflow import tf

MAX_SAMPLES = 256
MAX_BYTES = 2 << 30
MAX_DOCUMENT = 256 << 20  # Characters. JSON Lines may be of any length.
_BLOCK = 1 << 20
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".bmp", ".webp")
_IMAGE_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a")
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX)")
_SHARD = re.compile(r"record|\.(jsonl|ndjson|npz)(\.gz)?$", re.IGNORECASE)
_UNREADABLE = (
    *(ValueError, TypeError, EOFError, RecursionError),
    *(gzip.BadGzipFile, zipfile.BadZipFile, zlib.error),
)


@dataclass(frozen=True)
class Sample:
    """One request, or one row of a request, not yet tied to a signature.

    Attributes:
        where: Its place in the user's files, for messages.
        value: A mapping by input name, or the value of the only input.
        is_row: Whether it lacks the batch dimension.
    """

    where: str
    value: Any
    is_row: bool
    signature: str | None = None
    is_image: bool = False


@dataclass(frozen=True)
class Broken:
    """A record that cannot be read, or the rest of a file.

    Attributes:
        problem: What is wrong with it, as a sentence that names the place.
    """

    where: str
    problem: str


Item = Sample | Broken
ArrayReader = Callable[[str, IO[bytes]], Iterable[Item]]


def read_samples(path: str) -> tuple[list[Sample], bool]:
    """Up to `MAX_SAMPLES` samples, and whether there were more."""
    if not storage.exists(path):
        raise InputError(f"The samples {path} do not exist. Check the path.")
    files = files_in(path)[0] if storage.is_dir(path) else [path]
    samples = []
    for item in itertools.islice((x for file in files for x in stream(file)), MAX_SAMPLES + 1):
        if isinstance(item, Broken):
            raise InputError(item.problem)
        samples.append(item)
    if not samples:
        raise InputError(f"{path} holds no samples. Give one with some, or leave out --samples.")
    return samples[:MAX_SAMPLES], len(samples) > MAX_SAMPLES


def files_in(folder: str) -> tuple[list[str], list[str]]:
    """Its images or, if it has none, its shards; and then its other files that are not hidden."""
    shown = [name for name in storage.list_files(folder) if not _HIDDEN.search(name)]
    names = list(filter(is_image, shown)) or [name for name in shown if _SHARD.search(name)]
    others = sorted(set(shown).difference(names))
    return [storage.join(folder, n) for n in names], [storage.join(folder, n) for n in others]


def is_image(path: str) -> bool:
    return path.lower().endswith(_IMAGE_SUFFIXES)


def stream(
    path: str, arrays: ArrayReader | None = None, watch: Callable[[IO[bytes]], None] | None = None
) -> Iterator[Item]:
    """The records of one file, as they are read.

    `arrays` reads NumPy's formats in its own way, and `watch` is handed the open file.
    """
    try:
        with storage.open_file(path) as stored:
            if watch:
                watch(stored)
            zipped = _peek(stored).startswith(b"\x1f\x8b\x08")
            file = cast(IO[bytes], gzip.GzipFile(fileobj=stored)) if zipped else stored
            start = _peek(file)
            if tfrecord.is_tfrecord(start):
                yield from _records(path, file)
            elif not start.startswith((b"PK\x03\x04", b"PK\x05\x06", b"\x93NUMPY")):
                image = is_image(path) or start.startswith(_IMAGE_MAGIC)
                yield from (
                    [Sample(path, _whole(file), True, is_image=True)]
                    if image
                    else _text(path, file)
                )
            elif arrays:
                yield from arrays(path, file)
            else:
                yield Sample(path, read_arrays(file), is_row=False)
    except _UNREADABLE as error:
        yield Broken(path, f"Cannot read {path}: {error}.")


def _peek(file: IO[bytes]) -> bytes:
    start = file.read(16)
    file.seek(0)
    return start


def _whole(file: IO[bytes]) -> bytes:
    data = b"".join(itertools.islice(iter(lambda: file.read(_BLOCK), b""), MAX_BYTES // _BLOCK))
    if file.read(1):
        raise ValueError(f"it is over {MAX_BYTES >> 30} GiB, so give it in parts")
    return data


def read_arrays(file: IO[bytes]) -> Any:
    try:
        loaded = np.load(io.BytesIO(_whole(file)), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        return loaded["arr_0"] if loaded.files == ["arr_0"] else dict(loaded)
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        raise ValueError(
            "it holds pickled objects, which are never loaded. Save text as np.array(texts, str), "
            "and other bytes as JSON with b64"
        ) from error


def _records(path: str, file: IO[bytes]) -> Iterator[Sample]:
    for number, record in enumerate(tfrecord.read_records(file), 1):
        where = f"{path}, record {number}"
        requests = [] if _is_example(record) else warmup.decode(record)
        for signature, request in requests:
            yield Sample(where, request, is_row=False, signature=signature)
        if not requests:
            yield Sample(where, record, is_row=True)


def _is_example(record: bytes) -> bool:
    try:
        return bool(tf.train.Example.FromString(record).features.feature)
    except DecodeError:
        return False


def _text(path: str, file: IO[bytes]) -> Iterator[Item]:
    """Lines of text, lines of JSON, or one JSON document. The first lines decide."""
    name = path.lower().removesuffix(".gz")
    by_line = name.endswith((".jsonl", ".ndjson"))
    is_json = by_line or name.endswith(".json")
    if not (is_json or name.endswith(".txt")):
        text.check_is_text(file)
    lines = text.lines(file)
    first = list(itertools.islice(lines, 2))
    if first and (is_json or (first[0][1].lstrip()[0] in "{[" and not name.endswith(".txt"))):
        parsed = [_is_json(line) for _, line in first]
        if parsed == [True, True]:
            is_json = True
        elif not by_line or first[0][1].strip() in ("{", "["):
            try:
                yield from _document(path, text.read(file, MAX_DOCUMENT))
                return
            except ValueError as error:
                objects = (
                    ok and line.lstrip()[0] == "{"
                    for ok, (_, line) in zip(parsed, first, strict=True)
                )
                if is_json and not any(parsed):
                    kind = (
                        "is not valid JSON"
                        if isinstance(error, json.JSONDecodeError)
                        else "cannot be read"
                    )
                    yield Broken(path, f"{path} {kind}: {error}. Mend it.")
                    return
                is_json = is_json or any(objects)
            first, lines = [], text.lines(file)
    for number, line in itertools.chain(first, lines):
        yield from _line(f"{path}, line {number}", line, is_json)


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _document(path: str, document: str) -> list[Sample]:
    whole = _JSON.decode(document)
    return _request(path, {"instances": whole} if isinstance(whole, list) else whole)


def _line(where: str, line: str, is_json: bool) -> Sequence[Item]:
    try:
        data = line.encode()
        return _request(where, _JSON.decode(line)) if is_json else [Sample(where, data, True)]
    except UnicodeEncodeError:
        return [Broken(where, f"{where} is not UTF-8. {text.REMEDY}.")]
    except json.JSONDecodeError as error:
        return [Broken(where, f"{where} is not valid JSON: {error.msg}. Mend it.")]
    except _UNREADABLE as error:
        return [Broken(where, f"Cannot read {where}: {error}.")]


def _bytes(item: dict[str, Any]) -> Any:
    if item.keys() != {"b64"}:
        return item
    code = "".join(str(item["b64"]).split()).rstrip("=")
    try:
        return base64.b64decode(code + "=" * (-len(code) % 4), altchars="-_", validate=True)
    except ValueError:
        return item  # No input takes this, so it fails its own record alone.


_JSON = json.JSONDecoder(object_hook=_bytes)


def _request(where: str, body: Any) -> list[Sample]:
    """The samples in one body of TF Serving's REST API, or the one row that anything else is."""
    keys = body.keys() - {"signature_name"} if isinstance(body, dict) else None
    if keys == {"inputs"}:
        return [Sample(where, body["inputs"], False, body.get("signature_name") or None)]
    if keys in ({"examples"}, {"examples", "context"}) and _are_objects(body["examples"]):
        rows = [_example({**body.get("context", {}), **row}) for row in body["examples"]]
        return [Sample(where, rows, False, body.get("signature_name") or None)]
    if keys == {"instances"} and isinstance(body["instances"], list):
        return [
            Sample(f"{where}, instance {number}", row, True, body.get("signature_name") or None)
            for number, row in enumerate(body["instances"], 1)
        ]
    return [Sample(where, body, is_row=True)]


def _are_objects(rows: Any) -> bool:
    return isinstance(rows, list) and all(isinstance(row, dict) for row in rows)


def _example(features: dict[str, Any]) -> bytes:
    """A row of a Classify or Regress body. As in TF Serving, the JSON's types decide."""
    example = tf.train.Example()
    for key, given in features.items():
        items = given if isinstance(given, list) else [given]
        feature = example.features.feature[key]
        if any(isinstance(item, str | bytes) for item in items):
            feature.bytes_list.value.extend(i.encode() if isinstance(i, str) else i for i in items)
        elif any(isinstance(item, float) for item in items):
            feature.float_list.value.extend(items)
        else:
            feature.int64_list.value.extend(items)
    return bytes(example.SerializeToString())
