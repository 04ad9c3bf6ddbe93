"""Write a checkpoint again without its optimizer state."""

from __future__ import annotations

from tensorlift import storage
from tensorlift.checkpoint import _output
from tensorlift.checkpoint._format import OBJECT_GRAPH
from tensorlift.checkpoint._open import open_v2
from tensorlift.checkpoint._results import Written
from tensorlift.checkpoint._rewrite import rewrite
from tensorlift.checkpoint._rules import Names, Rules, as_scopes
from tensorlift.checkpoint._writer import Writer
from tensorlift.storage._paths import PathLike


def strip(
    src: PathLike,
    dst: PathLike,
    *,
    drop: Names | None = None,
    keep_optimizer: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
) -> Written:
    """Write a checkpoint without the bytes of its optimizer state, or of the scopes in `drop`.

    The step and moving averages stay, and so does whatever is in doubt.

        checkpoint.strip("runs/7", "release")
    """
    stored = open_v2(src)
    change = rewrite(stored, Rules(None), drop=as_scopes(drop), strip=not keep_optimizer)
    prefix = _output.choose_prefix(dst, [stored], overwrite=overwrite)
    dropped, notes = change.dropped(stored), [*stored.notes, *change.notes]
    if not dropped and not keep_optimizer:
        notes.append("No optimizer state was found. Name any that is there with --drop.")
    if dropped and storage.exists(f"{stored.prefix}.meta"):
        notes.append("The .meta graph would ask for what was dropped, and is left out.")
    for name, _ in change.pairs:
        stored.check_present(name)
    if not dry_run:
        with _output.drafting(prefix, 1, notes, overwrite=overwrite) as draft:
            with storage.open_file(draft.new_shard(0), write=True) as file:
                writer = Writer(file)
                for name, new_name in change.pairs:
                    writer._copy(stored, name, new_name)
                if change.graph is not None:
                    writer._add_strings(OBJECT_GRAPH, (), [change.graph])
            draft.commit(writer._index(), meta=None if dropped else f"{stored.prefix}.meta")
    kept, gone = (sum(map(stored._stored_bytes, names)) for names in (dict(change.pairs), dropped))
    count = len(change.pairs)
    return Written((stored.prefix,), prefix, not dry_run, count, kept, dropped, gone, tuple(notes))
