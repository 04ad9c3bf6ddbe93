"""Cut a model for the engines, and put it together again as functions of arrays."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from tensorlift._convert.options import Options
from tensorlift._convert.staging import Decisions, Slot, Staged
from tensorlift._engines import segments
from tensorlift._engines.base import Arrays, Function, Task
from tensorlift._graph import effects, ops
from tensorlift._graph.ir import Graph, Node
from tensorlift._graph.session import Session, load
from tensorlift._graph.source import Source
from tensorlift._graph.types import Array
from tensorlift._lowering.guard import calling, compilable, needed_inputs
from tensorlift._passes.pipeline import PassError
from tensorlift._planner.cost import HEAVY
from tensorlift._serve.choices import MERGED, MERGED_HERE, PLAIN, SPLIT, STORED, Choice, Found
from tensorlift._targets import cpu

MAX_STAGES = 8
_MIN_SHARE = 0.01


class Workshop:
    """Simplifies the model when that is first needed.

    Attributes:
        changes_state: Whether any signature does. All must then share one session.
    """

    def __init__(self, source: Source, planning: Options, padded: bool) -> None:
        """`padded` says that the host pads to length buckets, which no stage may take in."""
        self.source, self.options, self._padded = source, planning, padded
        self.changes_state = any(map(effects.written, source.model.graphs()))

    @functools.cached_property
    def staged(self) -> Staged:
        model, decisions, skip = self.source.model, Decisions(), set[str]()
        if self._padded:
            model = model.map_graphs(_with_host_fixed)
        while True:
            try:
                staged = Staged(model, self.options, decisions, skip)
                for slot in staged.slots:
                    slot.call.bodies = (staged.form(slot, cpu.RULE_OPTIONS)[0],)
            except PassError as error:
                skip.add(error.name)
            else:
                return staged

    def graph(self, name: str) -> Graph:
        return self.staged.signature(name).graph

    def slots(self, name: str) -> dict[str, Slot]:
        return {s.part.stage.name: s for s in self.staged.slots if name in s.signatures}

    def free_stages(self, name: str) -> tuple[list[str], dict[str, str]]:
        """The stages that can run outside the graph, and why each other stage cannot."""
        graph, slots, stages = self.graph(name), self.slots(name), self.staged.plans[name].stages
        least = _MIN_SHARE * sum(stage.flops for stage in stages if not stage.inside)
        free: list[str] = []
        staying = {}
        for stage in sorted(stages, key=lambda stage: -stage.flops):
            if stage.placement == "host":
                staying[stage.name] = "it is a host stage"
            elif stage.inside:
                staying[stage.name] = "a loop or branch on the host holds it"
            elif len(free) == MAX_STAGES or stage.flops < least:
                staying[stage.name] = "it is too small a part of the whole to pay for a call"
            elif not (stage.inputs and stage.outputs):
                staying[stage.name] = "it takes or gives nothing"
            else:
                try:
                    segments.cut(graph, [slots[other].call for other in [*free, stage.name]])
                    free.append(stage.name)
                except segments.EntangledError as error:
                    staying[stage.name] = str(error)
        return free, {stage.name: staying[stage.name] for stage in stages if stage.name in staying}


def _with_host_fixed(graph: Graph) -> Graph:
    graph = graph.copy()
    for node in graph.nodes():
        if node.inputs and node.op != ops.CALL and node not in graph.inputs:
            node.attrs[ops.ON_HOST] = True
    return graph


class Assembly:
    """Fresh sessions that hold what the given routes need.

    Attributes:
        tasks: By signature and stage.
    """

    def __init__(
        self,
        workshop: Workshop,
        choices: Mapping[str, Choice],
        routes: Mapping[str, Collection[str]],
        original: Session | None = None,
    ) -> None:
        """`original` is a load of the source, to use in the place of a new one."""
        self._workshop, self._stack = workshop, contextlib.ExitStack()
        self._cuts: dict[str, segments.Segments] = {}
        self._sessions: list[Session] = []
        self.tasks: dict[str, dict[str, Task]] = {name: {} for name in routes}
        source, threads = workshop.source, workshop.options.threads
        graphs: dict[str, Graph] = {}
        for name, own in routes.items():
            graphs |= self._graphs(name, own, choices[name].stages)
        stored = [name for name, own in routes.items() if STORED in own]
        self._shares_state = bool(graphs) and workshop.changes_state
        if self._shares_state:
            graphs |= {f"{n} {STORED}": source.model.signatures[n].graph.copy() for n in stored}
        with self._stack as stack:
            if stored and not self._shares_state:
                if original is None or workshop.changes_state:
                    original = stack.enter_context(source.load(threads))
                self._original = original
                self._sessions.append(self._original)
            if graphs:
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorlift-"))
                model = workshop.staged.model().serving(graphs)
                self._session = stack.enter_context(load(model, Path(scratch), threads))
                self._sessions.append(self._session)
            self._stack = stack.pop_all()
        for name in self._cuts:
            self.tasks[name] = {
                s: self._task(name, s, found) for s, found in choices[name].stages.items()
            }

    def close(self) -> None:
        self._stack.close()

    def comparable(self, array: Array) -> Array:
        for session in self._sessions:
            array = session.comparable(array)
        return array

    def route(self, name: str, route: str, stages: Mapping[str, Function]) -> Function:
        """A function from the signature's feeds to its fetches."""
        if route == STORED and not self._shares_state:
            signature = self._workshop.source.model.signatures[name]
            return self._original.function(name, signature.feeds)
        if route != SPLIT:
            graph = STORED if route == STORED else MERGED
            return self._session.function(f"{name} {graph}", here=route == MERGED_HERE)
        cut, slots = self._cuts[name], self._workshop.slots(name)
        called = {slots[stage].call: function for stage, function in stages.items()}
        functions = [
            called[step.work]
            if isinstance(step.work, Node)
            else self._session.function(f"{name} host {index}", here=_is_light(step.work))
            for index, step in enumerate(cut.steps)
        ]
        return _in_sequence(functions, cut)

    def _graphs(
        self, name: str, routes: Collection[str], stages: Collection[str]
    ) -> dict[str, Graph]:
        graphs = {}
        if MERGED in routes or MERGED_HERE in routes:
            graphs[f"{name} {MERGED}"] = self._workshop.graph(name).copy()
        if SPLIT in routes:
            slots = self._workshop.slots(name)
            calls = {stage: slots[stage].call for stage in stages}
            self._cuts[name] = segments.cut(self._workshop.graph(name), calls.values())
            for index, step in enumerate(self._cuts[name].steps):
                if isinstance(step.work, Graph):
                    graphs[f"{name} host {index}"] = step.work
            for stage, call in calls.items():
                graphs[f"{name} {stage}"] = call.bodies[0].copy()
                compiled = calling(compilable(call.bodies[0]), "compiled", ops.COMPILED)
                graphs[f"{name} {stage} compiled"] = compiled
        return graphs

    def _task(self, name: str, stage: str, found: Found) -> Task:
        picked = any(pick.name == PLAIN for pick in found.picks)
        slot = self._workshop.slots(name)[stage]
        checks, varying = self._workshop.options.settings.checks, slot.part.varying
        return Task(
            body=slot.plain,
            varying=varying,
            needed=needed_inputs(slot.plain, varying, checks),
            model=self._workshop.source.model,
            plain=self._session.function(f"{name} {stage}", lazy=not picked),
            compiled=self._session.function(f"{name} {stage} compiled", here=True, lazy=True),
        )


def _is_light(segment: Graph) -> bool:
    """Whether handing its ops to TensorFlow's threads would take longer than running them."""
    return not any(n.bodies or n.op in HEAVY or n.op in ops.ENTER for n in segment.nodes())


def _in_sequence(functions: Sequence[Function], cut: segments.Segments) -> Function:
    steps = [(function, step.takes) for function, step in zip(functions, cut.steps, strict=True)]

    def run(arrays: Arrays) -> Arrays:
        values = list(arrays)
        for function, takes in steps:
            values += function([values[number] for number in takes])
        return [values[number] for number in cut.outputs]

    return run
