"""Names for scopes."""

from __future__ import annotations

import re
import unicodedata

from tensorlift._errors import InputError

_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])")
_WORD = re.compile(r"[A-Za-z0-9]+")


def scope_name(name: str) -> str:
    """A CamelCase name as a snake_case one that `tf.name_scope` accepts. It needs no TensorFlow.

    >>> scope_name("HTTPEncoder"), scope_name("Conv2DTranspose"), scope_name("_Hidden")
    ('http_encoder', 'conv2d_transpose', 'private_hidden')

    A scope cannot begin with an underscore, so `private` goes before one. Accents are dropped, and
    any other character that is no ASCII letter or digit separates words.
    """
    if not isinstance(name, str):
        raise InputError(f"name must be a str, not {name!r}. For a class, pass its __name__.")
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    words = _WORD.findall(_WORD_START.sub("_", plain))
    if name.startswith("_"):
        words.insert(0, "private")
    if not words:
        raise InputError(f"A scope's name needs an ASCII letter or digit, and {name!r} has none.")
    return "_".join(words).lower()
