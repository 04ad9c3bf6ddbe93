"""Words and numbers as they are shown."""

from __future__ import annotations

from collections.abc import Iterable

from rich import box
from rich.table import Table
from rich.text import Text

from tensorlift._records.plan import TensorSpec


def printable(text: str) -> str:
    """The text with escape codes, line breaks and marks that reverse it all spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain(text: str, style: str = "") -> Text:
    """One line with words from a model or a user, in which no markup or escape code does anything.

    Only the line breaks that it begins with are kept, so a name cannot forge a line of its own.
    """
    line = text.lstrip("\n")
    return Text(text.removesuffix(line) + printable(line), style)


def table(headings: Iterable[str], rows: Iterable[Iterable[str | list[str]]]) -> Table:
    """A cell is one line, or a list of lines."""
    view = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in headings:
        view.add_column(plain(heading), overflow="fold")
    for row in rows:
        cells = ([cell] if isinstance(cell, str) else cell for cell in row)
        view.add_row(*(Text("\n".join(map(printable, lines))) for lines in cells))
    return view


def count(amount: float, unit: str = "") -> str:
    for prefix in ("", "k", "M", "G"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}".rstrip()
        amount /= 1000
    return f"{amount:.3g} T{unit}"


def memory(size: int) -> str:
    """Bytes in binary units, in which chips are sold and limits are stated."""
    amount, unit = float(size), "B"
    for larger in ("KiB", "MiB", "GiB", "TiB"):
        if amount >= 999.5:
            amount, unit = amount / 1024, larger
    return f"{amount:.3g} {unit}"


def many(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def tensor(spec: TensorSpec) -> str:
    sizes = ["..."] if spec.shape is None else ["?" if s is None else str(s) for s in spec.shape]
    return f"{spec.dtype}[{','.join(sizes)}]"


def some(items: Iterable[str], limit: int) -> str:
    return ", ".join(first(items, limit))


def first(items: Iterable[str], limit: int) -> list[str]:
    listed = list(items)
    more = [f"and {len(listed) - limit} more"] if len(listed) > limit else []
    return [*listed[:limit], *more]
