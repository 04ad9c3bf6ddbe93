"""One spelling for each storage path."""

from __future__ import annotations

import os
import re

_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9]+):(?P<slashes>//?)(?P<rest>.*)", re.I | re.DOTALL)
_USUAL = {"gcs": "gs", "s3a": "s3"}
_CLUSTERS = ("hdfs", "viewfs")
_SCHEMES = ("file", "gs", "s3", *_USUAL, *_CLUSTERS)


def normalize(path: str | os.PathLike[str]) -> str:
    """Change the spelling, never the place: in an object's key, `//` and `..` are characters."""
    text = os.fspath(path)
    url = _URL.fullmatch(text)
    if url is None or url["scheme"].lower() not in _SCHEMES:
        return os.path.expanduser(text)
    scheme, rest = url["scheme"].lower(), url["rest"]
    # `pathlib` keeps one slash of the two or three. Only a port then shows that a host follows.
    names_host = re.fullmatch(r".+:\d+", rest.partition("/")[0])
    if url["slashes"] == "/" and (scheme == "file" or (scheme in _CLUSTERS and not names_host)):
        rest = "/" + rest
    if scheme == "file":
        return os.path.expanduser(rest)
    return f"{_USUAL.get(scheme, scheme)}://{rest.rstrip('/') or rest[:1]}"
