"""Hold lowered stages to the compilers: what they refuse, what fits, and what it costs."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from tensorlift._convert.options import Options
from tensorlift._convert.staging import Decisions, Slot, Staged
from tensorlift._graph import types
from tensorlift._graph.ir import Graph
from tensorlift._graph.model import Model
from tensorlift._lowering.crossing import Sizes
from tensorlift._lowering.lower import Case
from tensorlift._lowering.opened import shapes_within
from tensorlift._lowering.settings import PASSES
from tensorlift._lowering.sightings import Sighting, extrapolate
from tensorlift._planner.plan import tensor_spec
from tensorlift._planner.reasons import REFUSED
from tensorlift._records.plan import Compilation, Lowering
from tensorlift._records.report import DroppedPass
from tensorlift._targets import tpu, tpu_compiler
from tensorlift._targets.tpu_compiler import Figures
from tensorlift._targets.tracing import RefusedError, stablehlo

_Check = Callable[[Graph, Sequence[Sizes]], object]
_LARGE_SHARE = 4  # Tensors that together take less than this part of a device's memory will fit.


class PlanAgain(Exception):
    """Something stood in the way, and `Decisions` now keeps it from being tried again."""


class Compilers:
    """The checks for one target. Call `close` afterwards."""

    def __init__(self, model: Model, options: Options, decisions: Decisions) -> None:
        self._model, self._options, self._decisions = model, options, decisions
        self._chip = options.settings.chip
        usable = self._chip and tpu_compiler.versions() and options.compile is not False
        self._compiler = tpu_compiler.Compiler(self._chip) if self._chip and usable else None
        self._modules: dict[tuple[Graph, tuple[Sizes, ...]], str] = {}
        self._figures: dict[tuple[Graph, tuple[Sizes, ...]], Figures] = {}
        self._largest: dict[Slot, int] = {}

    def close(self) -> None:
        if self._compiler:
            self._compiler.close()

    def check(self, staged: Staged) -> None:
        """The quick checks: TensorFlow's bridge for a TPU, and XLA's own lowering."""
        settings = self._options.settings
        for slot, case in _cases(staged) if settings.accelerator and settings.compiled else ():
            self._options.say(f"Checking {slot.label} at batch {case.batch_size}")
            self._insist(staged, slot, case, self._lower)

    def compile(self, staged: Staged, *, only_large: bool = False) -> None:
        """Run the TPU compiler if it is installed. `only_large` skips what is sure to fit."""
        for slot, case in _cases(staged) if self._compiler else ():
            if not only_large or _LARGE_SHARE * _total_bytes(case) > self._limit:
                self._options.say(f"Compiling {slot.label} at batch {case.batch_size}")
                self._insist(staged, slot, case, self._compile)
        for slot in staged.slots:
            if too_large := [case.batch_size for case in slot.cases if not self._fits(case)]:
                self._largest[slot] = self._largest_batch(staged, slot, min(too_large))

    def misfits(self, staged: Staged) -> list[str]:
        """A sentence for each stage that is too large."""
        found = []
        for slot in (slot for slot in staged.slots if slot in self._largest):
            case = min((c for c in slot.cases if not self._fits(c)), key=lambda c: c.batch_size)
            need = self._figures[case.program, case.shapes].hbm_bytes
            needs = f"needs {need / 2**30:.1f} GiB" if need else "needs more"
            remedy = f"The largest batch that fits is {self._largest[slot]}: lower --batch-sizes."
            if not self._largest[slot]:
                remedy = (
                    "No batch fits: choose a larger chip, or move part of it with --keep-on-host."
                )
            found.append(
                f"{slot.label} does not fit at batch {case.batch_size}: it {needs} of memory, and "
                f"a {self._options.target} device has {self._limit / 2**30:g} GiB, less a "
                f"reserve. {remedy}"
            )
        return found

    def describe(self, slot: Slot) -> Lowering | None:
        if (lowered := slot.lowered) is None:
            return None
        return Lowering(
            passes=tuple(lowered.passes),
            not_batched=lowered.not_batched,
            kept_float32=tuple(sorted(slot.float32)),
            imprecise=tuple(lowered.imprecise),
            compilations=tuple(map(self._compilation, lowered.cases)),
            largest_batch_size=self._largest.get(slot),
        )

    @property
    def _limit(self) -> int:
        return self._chip.hbm_bytes // self._chip.devices if self._chip else 0

    def _fits(self, case: Case) -> bool:
        figures = self._figures.get((case.program, case.shapes))
        return figures is None or figures.fits

    def _lower(self, program: Graph, shapes: Sequence[Sizes]) -> str:
        key = program, tuple(shapes)
        if key not in self._modules:
            if self._chip and all(known is not program for known, _ in self._modules):
                tpu.check_bridge(program, shapes, self._model)
            self._modules[key] = stablehlo(program, shapes, self._model)[0]
        return self._modules[key]

    def _compile(self, program: Graph, shapes: Sequence[Sizes]) -> Figures:
        assert self._compiler is not None
        figures = self._compiler.compile(self._lower(program, shapes))
        self._figures[program, tuple(shapes)] = figures
        return figures

    def _insist(self, staged: Staged, slot: Slot, case: Case, check: _Check) -> None:
        """If the check fails, find the op or the pass at fault, rule it out, and plan again."""
        if not (refusal := _refusal(check, case.program, case.shapes)):
            return
        self._options.say(f"Looking for what is refused in {slot.label}")
        sighting = Sighting(case.batch_size, case.length, case.guard)
        passes = [name for name in PASSES if slot.lowered and name in slot.lowered.passes]
        bare = self._relower(staged, slot, [sighting], case.batch_size, PASSES)[0]
        if passes and not _refusal(check, bare.program, bare.shapes):
            for name in passes:
                cases = self._relower(staged, slot, slot.sightings, case.batch_size, [name])
                if not any(_refusal(check, other.program, other.shapes) for other in cases):
                    passes = [name]
                    break
            self._decisions.dropped += [DroppedPass(name, refusal) for name in passes]
            raise PlanAgain
        nodes = [n for n in bare.program.nodes() if n.inputs]

        def refusal_up_to(count: int) -> str | None:
            made = (tensor for node in nodes[: count + 1] for tensor in node.outputs)
            read_later = {tensor for node in nodes[count + 1 :] for tensor in node.inputs}
            read_later.update(bare.program.outputs)
            outputs = [t for t in made if t in read_later and t.dtype != types.VARIANT]
            return (
                _refusal(check, Graph(bare.program.inputs, outputs), bare.shapes)
                if outputs
                else None
            )

        first = bisect.bisect(range(len(nodes) - 1), False, key=lambda n: bool(refusal_up_to(n)))
        names = [node.name for node in slot.part.nodes]
        blamed = [nodes[first].name] if nodes and nodes[first].name in names else names
        self._decisions.refused.setdefault(slot.signatures[0], {}).update(
            dict.fromkeys(blamed, REFUSED.about(refusal=refusal_up_to(first) or refusal))
        )
        raise PlanAgain

    def _relower(
        self,
        staged: Staged,
        slot: Slot,
        seen: Sequence[Sighting],
        size: int,
        without: Sequence[str],
    ) -> list[Case]:
        dropped = [fault.name for fault in self._decisions.dropped]
        settings = self._options.settings.without([*without, *dropped])
        body, _ = staged.form(slot, slot.choice.options)
        return staged.lower(
            slot, body, dataclasses.replace(settings, batch_sizes=(size,)), seen
        ).cases

    def _largest_batch(self, staged: Staged, slot: Slot, too_large: int) -> int:
        def fails(size: int) -> bool:
            self._options.say(f"Seeing whether {slot.label} fits at batch {size}")
            seen = []
            for length in dict.fromkeys(sighting.length for sighting in slot.sightings):
                own = [sighting for sighting in slot.sightings if sighting.length == length]
                seen += [*own, *filter(None, [extrapolate(own, size)])]
            cases = self._relower(staged, slot, seen, size, ())
            try:
                return not (cases and all(self._compile(c.program, c.shapes).fits for c in cases))
            except RefusedError:
                return True

        known = max((c.batch_size for c in slot.cases if c.batch_size < too_large), default=0)
        return known + bisect.bisect(range(known + 1, too_large), False, key=fails)

    def _compilation(self, case: Case) -> Compilation:
        inputs = tuple(map(tensor_spec, case.program.parameters, case.shapes))
        found = shapes_within(case.program, case.shapes)
        outputs = [tensor_spec(t, found.get(t)).bytes for t in case.program.outputs]
        record = Compilation(
            batch_size=case.batch_size,
            length=case.length,
            status="not compiled",
            inputs=inputs,
            bytes_in=sum(spec.bytes or 0 for spec in inputs),
            bytes_out=None if None in outputs else sum(filter(None, outputs)),
        )
        figures = self._figures.get((case.program, case.shapes))
        if figures is None or self._chip is None:
            return record
        record = dataclasses.replace(
            record, hbm_bytes=figures.hbm_bytes, hbm_limit_bytes=self._limit
        )
        if not figures.fits:
            return dataclasses.replace(record, status="does not fit")
        # The compiler's count includes traffic that never leaves the core. Only this must.
        traffic = min(figures.bytes_accessed, figures.argument_bytes + sum(figures.outputs))
        seconds = max(
            figures.flops / self._chip.flops_per_second, traffic / self._chip.hbm_bytes_per_second
        )
        return dataclasses.replace(
            record,
            status="compiled",
            padded_bytes_in=sum(figures.inputs[: len(inputs)]),
            padded_bytes_out=sum(figures.outputs),
            argument_bytes=figures.argument_bytes,
            flops=figures.flops,
            bytes_accessed=figures.bytes_accessed,
            roofline_lower_bound_ms=1e3 * seconds * self._chip.devices,
        )


def _cases(staged: Staged) -> Iterator[tuple[Slot, Case]]:
    return ((slot, case) for slot in staged.slots for case in slot.cases)


def _refusal(check: _Check, program: Graph, shapes: Sequence[Sizes]) -> str | None:
    try:
        check(program, shapes)
    except RefusedError as error:
        return str(error)
    return None


def _total_bytes(case: Case) -> int:
    found = shapes_within(case.program, case.shapes).items()
    return sum(tensor_spec(tensor, shape).bytes or 0 for tensor, shape in found)
