"""Lower one stage: specialise it for the shapes that it will see, and apply each pass in turn."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tensorlift._graph import ops, types
from tensorlift._graph.inline import instantiate
from tensorlift._graph.ir import Graph, Node, Tensor, call, cast, constant, function, inputs_like
from tensorlift._graph.weights import Weight
from tensorlift._lowering import (
    barriers,
    batching,
    byte_packing,
    full_precision,
    layout,
    precision,
    space_to_depth,
)
from tensorlift._lowering import settings as passes
from tensorlift._lowering.crossing import Crossing, Recoding, Sizes
from tensorlift._lowering.guard import Branch, Guard, calling, compilable, dispatch, needed_inputs
from tensorlift._lowering.opened import shapes_within
from tensorlift._lowering.pixels import Pixels
from tensorlift._lowering.rows import SIZES, MixedRowsError
from tensorlift._lowering.settings import Settings
from tensorlift._lowering.sightings import Sighting
from tensorlift._lowering.variables import Variables

_Adapter = Callable[[Sequence[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Stage:
    """A stage, and what is known of it.

    Attributes:
        varying: The inputs whose values can differ at one shape.
        pixels: The inputs that hold images.
        looped: Whether a host loop calls it.
        float32: The nodes, and inputs by `input_site`, that must not be rounded.
    """

    body: Graph
    varying: Collection[int]
    sightings: Sequence[Sighting]
    pixels: Mapping[int, Pixels]
    looped: bool
    float32: Collection[str]


@dataclass(frozen=True)
class Case:
    """One compilation.

    Attributes:
        guard: The stage's inputs.
        shapes: The program's inputs, as they cross.
        program: What runs on the device, with its weights as constants.
        whole: The same with the host's share of the work, so on the stage's own tensors.
    """

    batch_size: int
    length: int | None
    guard: Guard
    shapes: tuple[Sizes, ...]
    program: Graph
    whole: Graph


@dataclass
class Lowered:
    """The result.

    Attributes:
        passes: Those that changed something.
        not_batched: Why batching was refused, if it was.
        imprecise: The products that the hardware may round although the twin does not.
    """

    body: Graph
    cases: list[Case] = field(default_factory=list)
    passes: dict[str, None] = field(default_factory=dict)
    not_batched: str | None = None
    imprecise: dict[str, None] = field(default_factory=dict)


def input_site(port: int) -> str:
    return f"input {port}"


def lower(
    stage: Stage, settings: Settings, tidy: Callable[[Graph], Graph], variables: Variables
) -> Lowered:
    return _Lowering(stage, settings, tidy, variables).run()


class _Lowering:
    def __init__(
        self, stage: Stage, settings: Settings, tidy: Callable[[Graph], Graph], variables: Variables
    ) -> None:
        self._stage, self._settings, self._tidy, self._variables = stage, settings, tidy, variables
        self._result = Lowered(stage.body)
        self._rounded: dict[str, Weight] = {}
        self._needed = needed_inputs(stage.body, stage.varying)

    def run(self) -> Lowered:
        result, body = self._result, self._stage.body
        if not self._settings.needs_shapes:
            crossing = Crossing(body.copy(), [()] * len(body.inputs))
            self._round(crossing, range(len(body.inputs)), {}, ())
            result.body = self._calling(crossing, list, list, None)
            return result
        by_length = itertools.groupby(self._stage.sightings, lambda sighting: sighting.length)
        branches = [branch for _, alike in by_length for branch in self._branches(list(alike))]
        fallback = precision.on_rounded_weights(body, self._rounded)
        if self._settings.accelerator:
            self._variables.hold_weights_of(fallback)
        result.body = dispatch(branches, fallback)
        return result

    def _branches(self, sightings: list[Sighting]) -> Iterator[Branch]:
        sightings = [s for s in sightings if all(0 not in shape for shape in s.guard.shapes)]
        if sightings and passes.BATCHING in self._settings.passes:
            try:
                yield from self._batched(sightings)
                return
            except MixedRowsError as error:
                self._result.not_batched = str(error)
        for sighting in sightings:
            wanted = sighting.batch_size in self._settings.batch_sizes
            if wanted and sighting.guard.values.keys() >= set(self._needed):
                yield from self._alone(sighting)

    def _batched(self, sightings: Sequence[Sighting]) -> Iterator[Branch]:
        stage, settings = self._stage, self._settings
        if stage.looped:
            raise MixedRowsError("a host loop calls it, and each turn would wait for a batch")
        rows = batching.ByRows(stage.body, stage.varying, self._needed, sightings)
        guards = {size: rows.guard(size) for size in settings.batch_sizes}
        if self._is_new(next(iter(guards.values()))):
            shapes = [(SIZES[0], *shape) for shape in rows.row_shapes]
            crossing = self._lower(rows.core, rows.ports, shapes, settings.batch_sizes)
            queue = batching.queue_name(crossing.program, crossing.shapes, settings)
            self._result.passes[passes.BATCHING] = None
            whole = self._whole(crossing, rows.take, rows.give)
            for size, guard in guards.items():
                sizes = tuple((size, *shape[1:]) for shape in crossing.shapes)
                case = Case(size, sightings[0].length, guard, sizes, crossing.program, whole)
                self._result.cases.append(case)
            body = self._calling(crossing, rows.take, rows.give, queue)
            yield Branch(body, rows.guards, batching.MOST_ROWS)

    def _alone(self, sighting: Sighting) -> Iterator[Branch]:
        """A program for just this case, since a TPU call tells shapes apart only by their size."""
        body, guard = self._stage.body, sighting.guard.keeping(self._needed)
        if not self._is_new(guard):
            return
        ports = [port for port in range(len(body.inputs)) if port not in guard.values]
        inputs = dict(zip(ports, inputs_like(body.parameters[port] for port in ports), strict=True))
        arguments = [
            inputs.get(port) or constant(guard.array(port, tensor.dtype))
            for port, tensor in enumerate(body.parameters)
        ]
        outputs, effects = instantiate(body, arguments)
        core = Graph([tensor.node for tensor in inputs.values()], outputs, effects, body.name)
        core.input_shapes = shapes = [guard.shapes[port] for port in ports]
        crossing = self._lower(core, ports, shapes, None)

        def take(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [tensors[port] for port in ports]

        whole, sizes = self._whole(crossing, take, list), tuple(crossing.shapes)
        case = Case(sighting.batch_size, sighting.length, guard, sizes, crossing.program, whole)
        self._result.cases.append(case)
        yield Branch(self._calling(crossing, take, list, None), [guard])

    def _is_new(self, guard: Guard) -> bool:
        return all(case.guard != guard for case in self._result.cases)

    def _lower(
        self, core: Graph, ports: Sequence[int], shapes: Sequence[Sizes], rows: Sequence[int] | None
    ) -> Crossing:
        """The passes, in order. `ports` has the stage's number for each of the core's inputs."""
        on, applied = self._settings.passes, self._result.passes
        program = self._tidy(core)
        crossing = Crossing(program, shapes)
        found = shapes_within(program, shapes)
        regrouped = space_to_depth.run(program, found) if passes.SPACE_TO_DEPTH in on else set()
        if regrouped:
            applied[passes.SPACE_TO_DEPTH] = None
            found = shapes_within(program, shapes)
        results = [types.static(found.get(tensor)) for tensor in program.outputs]
        self._round(crossing, ports, found, regrouped)
        if passes.LAYOUT in on:
            for side, tensors, sizes in (
                (crossing.recode_input, program.parameters, list(crossing.shapes)),
                (crossing.recode_output, list(program.outputs), results),
            ):
                for port, (tensor, shape) in enumerate(zip(tensors, sizes, strict=True)):
                    if shape and (
                        new := layout.relayout(tensor.dtype, shape[1:], rows or shape[:1])
                    ):
                        side(port, new)
                        applied[passes.LAYOUT] = None
        program.input_shapes = None
        return crossing

    def _round(
        self,
        crossing: Crossing,
        ports: Sequence[int],
        shapes: Mapping[Tensor, types.Shape],
        regrouped: Collection[Sizes],
    ) -> None:
        """Set the precision of the products, and the width at which each input crosses."""
        settings, applied, program = self._settings, self._result.passes, crossing.program
        reduced = passes.PRECISION in settings.passes
        dtype = precision.DTYPES[settings.precision] if reduced else types.FLOAT32
        narrow_inputs, rounded = [], set()
        if reduced:
            narrowing = precision.Narrowing(program, dtype, self._stage.float32)
            narrow_inputs, rounded = narrowing.crossing(), set(narrowing.nodes)
            narrowing.apply()
            self._rounded |= narrowing.weights
            if settings.compiled and rounded:
                barriers.run(program)
            applied |= dict.fromkeys([passes.PRECISION] if rounded else [])
        if settings.accelerator:
            # A TPU's default is bfloat16, which does not hold a float16 either.
            rounded = set() if settings.chip and dtype == types.FLOAT16 else rounded
            for node in full_precision.products(program, {types.FLOAT32, types.FLOAT16, dtype}):
                if node in rounded or (node.dtypes[0] != types.FLOAT32 and not settings.chip):
                    continue
                if passes.FULL_PRECISION in settings.passes and full_precision.ask(node, shapes):
                    applied[passes.FULL_PRECISION] = None
                else:
                    self._result.imprecise[node.name] = None
        for index, port in enumerate(ports):
            may_round = reduced and input_site(port) not in self._stage.float32
            shape, pixels, packed = crossing.shapes[index], self._stage.pixels.get(port), None
            if pixels and passes.BYTE_PACKING in settings.passes and (pixels.whole or may_round):
                kind, in_blocks = program.inputs[index].dtypes[0], (*shape[1:], 2) in regrouped
                packed = byte_packing.packing(pixels, kind, shape, in_blocks)
            if packed:
                crossing.recode_input(index, packed)
                applied[passes.BYTE_PACKING] = None
            elif may_round and index in narrow_inputs and settings.accelerator:
                narrow = Recoding(lambda x: cast(x, dtype), _widen, dtype, shape[1:])
                crossing.recode_input(index, narrow)

    def _whole(self, crossing: Crossing, take: _Adapter, give: _Adapter) -> Graph:
        inputs = inputs_like(self._stage.body.parameters)
        results = call(crossing.program, crossing.send(take(inputs))).outputs
        return function(inputs, give(crossing.receive(results)), self._stage.body.name)

    def _calling(
        self, crossing: Crossing, take: _Adapter, give: _Adapter, queue: bytes | None
    ) -> Graph:
        """The host's side of a program, on the stage's own tensors."""
        settings, body = self._settings, self._stage.body
        program = compilable(crossing.program) if settings.compiled else crossing.program.copy()
        if settings.accelerator:
            self._variables.hold_weights_of(program)
        marks = (ops.PROGRAM, ops.COMPILED) if settings.compiled else (ops.PROGRAM,)
        called = calling(program, "program", *marks)
        inputs = inputs_like(body.parameters)
        sent = crossing.send(take(inputs))
        effects: list[Node] = []
        if queue:
            results = batching.batch(called, sent, queue, settings)
        else:
            results, effects = instantiate(called, sent)
        outputs = give(crossing.receive(results))
        return Graph([tensor.node for tensor in inputs], outputs, effects, body.name)


def _widen(tensor: Tensor) -> Tensor:
    return cast(tensor, types.FLOAT32)
