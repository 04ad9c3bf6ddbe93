"""Import a package's modules when their names are first used, so that commands start at once."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping


def on_first_use(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """A module's `__getattr__`. `homes` lists the names in each module; "" has subpackages.

    A name may be given as `public=private`.
    """
    entries = ((module, name) for module, names in homes.items() for name in names.split())
    places = {name.partition("=")[0]: (module, name.rpartition("=")[2]) for module, name in entries}

    def find(name: str) -> object:
        if name not in places:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module, inner = places[name]
        home = importlib.import_module(f"{package}.{module or inner}")
        return getattr(home, inner) if module else home

    return find
