"""Find the fastest way through each signature that gives the stored model's answers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Mapping

from tensorlift._convert.bench import Bench
from tensorlift._convert.requests.fit import declared_shapes, has_batch
from tensorlift._convert.requests.shaping import with_rows
from tensorlift._engines.base import Arrays, Function
from tensorlift._graph.session import Request, Response, RunError
from tensorlift._lowering.rows import MixedRowsError
from tensorlift._lowering.sightings import Sighting
from tensorlift._serve.choices import (
    MERGED,
    MERGED_HERE,
    PLAIN,
    SPLIT,
    STORED,
    Choice,
    Choices,
    Found,
    Pick,
)
from tensorlift._serve.forms import Forms
from tensorlift._serve.racing import StageRace, climb, milliseconds, time_each
from tensorlift._serve.routing import routes_of, signature_rows
from tensorlift._serve.settings import Serving
from tensorlift._serve.workshop import Assembly, Workshop

_LABELS = {
    STORED: "as stored",
    MERGED: "simplified",
    MERGED_HERE: "simplified, on the caller's thread",
    SPLIT: "stage by stage",
}
_NOISE = 1.02  # What the stored graph may lose by and still be kept.
_HOPELESS = 1.5


def choose(bench: Bench, workshop: Workshop, forms: Forms, serving: Serving) -> Choices:
    return _Chooser(bench, workshop, forms, serving).run()


class _Chooser:
    def __init__(self, bench: Bench, workshop: Workshop, forms: Forms, serving: Serving) -> None:
        self._bench, self._workshop, self._forms, self._serving = bench, workshop, forms, serving
        self._model, self._options = bench.source.model, bench.options
        self._choices = {name: Choice() for name in self._model.signatures}
        self._times: dict[str, dict[int, dict[str, float]]] = {}
        self._wrong: dict[str, dict[str, str]] = {name: {} for name in self._choices}

    def run(self) -> Choices:
        usable = []
        for names in self._model.graphs().values():
            self._choices |= dict.fromkeys(names, self._choices[names[0]])
            if why := self._bench.reference.not_exercised.get(names[0]):
                self._leave(names[0], f"nothing else could be checked, since {why}. Give samples")
            else:
                usable.append(names[0])
        try:
            self._race(usable)
            self._verify(usable)
        except RunError as error:
            for name in usable:
                self._leave(name, f"its simplified graph fails: {error}")
        return {
            name: Choice(own.whole, own.stages, own.staying, self._row_outputs(name))
            for name, own in self._choices.items()
        }

    def _leave(self, name: str, reason: str) -> None:
        self._choices[name].whole = Found([], "it is not cut", [Pick(1, STORED, 0, reason)])

    def _race(self, names: Collection[str]) -> None:
        routes = {}
        for name in names:
            self._options.say(f"Simplifying and planning {name}")
            free, self._choices[name].staying = self._workshop.free_stages(name)
            self._choices[name].stages = {stage: Found() for stage in free}
            routes[name] = [STORED, MERGED, MERGED_HERE, *[SPLIT] * bool(free)]
        with contextlib.closing(self._assemble(routes)) as assembly:
            for name in names:
                requests = self._requests(name)
                if SPLIT in routes[name] and not self._race_stages(assembly, name, requests):
                    routes[name].remove(SPLIT)
                self._race_routes(assembly, name, routes[name], requests)

    def _assemble(self, routes: Mapping[str, Collection[str]]) -> Assembly:
        return Assembly(self._workshop, self._choices, routes, self._bench.session)

    def _requests(self, name: str) -> dict[int, Arrays]:
        """One for each batch size, and one of a further size if the original answers that."""
        signature, requests = self._model.signatures[name], dict(self._bench.cases[name].tuning)
        spare = next(size for size in range(2, len(requests) + 3) if size not in requests)
        request = with_rows(next(iter(requests.values())), signature, spare)
        with contextlib.suppress(RunError):
            if name not in self._bench.reference.changes_state:
                self._bench.session.run(name, request)
            requests[spare] = request
        return {size: [r[key] for key in signature.feeds] for size, r in requests.items()}

    def _race_stages(self, assembly: Assembly, name: str, requests: Mapping[int, Arrays]) -> bool:
        """Returns whether each stage has a pick."""
        tasks, stages = assembly.tasks[name], self._choices[name].stages
        inputs: dict[str, dict[int, Arrays]] = {stage: {} for stage in tasks}

        def watch(stage: str, size: int, arrays: Arrays) -> Arrays:
            stages[stage].sightings.append(Sighting.of(size, None, arrays, tasks[stage].varying))
            if size in self._bench.cases[name].tuning:
                inputs[stage][size] = arrays
            return tasks[stage].plain(arrays)

        for size, request in sorted(requests.items()):
            watched = {stage: functools.partial(watch, stage, size) for stage in tasks}
            with contextlib.suppress(RunError):
                assembly.route(name, SPLIT, watched)(request)
        for stage in (stage for stage in tasks if inputs[stage]):

            def say(form: str, stage: str = stage) -> None:
                self._options.say(f"Trying {stage} of {name} on {form}")

            tolerance = self._options.allowed_error
            race = StageRace(tasks[stage], self._forms, self._serving, tolerance, say)
            race.run(stages[stage], inputs[stage])
        return all(found.picks for found in stages.values())

    def _race_routes(
        self, assembly: Assembly, name: str, routes: list[str], requests: Mapping[int, Arrays]
    ) -> None:
        self._options.say(f"Timing {name}")
        found, times = self._choices[name].whole, self._times.setdefault(name, {})
        found.sightings = [
            Sighting.of(n, None, x, range(len(x))) for n, x in sorted(requests.items())
        ]
        functions = self._functions(assembly, name, routes)
        wanted = {size: requests[size] for size in self._bench.cases[name].tuning}

        def race(size: int, arrays: Arrays) -> Pick:
            times[size] = self._time(name, functions, arrays)
            for route, seconds in times[size].items():
                if route != SPLIT and seconds > _HOPELESS * min(times[size].values()):
                    del functions[route]
            return self._pick(name, size)

        try:
            rows = signature_rows(self._workshop.graph(name), found)
            counts = {count: x for x in wanted.values() if (count := rows.count(x))}
            most = max(counts, default=0)
            if not most:
                raise MixedRowsError("its requests have no rows")
        except MixedRowsError as error:
            found.not_by_rows = str(error)
            found.picks = [race(size, arrays) for size, arrays in sorted(wanted.items())]
        else:
            found.picks = climb(
                counts,
                lambda n: race(n, rows.window(counts[most], 0, min(most, n), n)),
                further=self._serving.climbs,
            )

    def _functions(
        self, assembly: Assembly, name: str, routes: Collection[str]
    ) -> dict[str, Function]:
        choice, tolerance = self._choices[name], self._options.allowed_error
        return routes_of(assembly, name, choice, routes, self._forms, tolerance, batching=False)

    def _time(
        self, name: str, functions: Mapping[str, Function], arrays: Arrays
    ) -> dict[str, float]:
        if name in self._bench.reference.changes_state:  # Many calls may fill a queue, and block.
            return {route: 1.0 for route in (STORED, SPLIT) if route in functions}
        return time_each(functions, arrays)

    def _pick(self, name: str, size: int) -> Pick:
        wrong, measured = self._wrong[name], self._times[name][size]
        times = {route: seconds for route, seconds in measured.items() if route not in wrong}
        faults = [f"{_LABELS[route]}, {why}" for route, why in wrong.items()]
        if not times:
            return Pick(size, STORED, max(measured.values()), "; ".join(faults))
        best = min(times, key=lambda route: times[route] / (_NOISE if route == STORED else 1))
        stages = self._choices[name].stages.values()
        moves = SPLIT in times and any(p.name != PLAIN for own in stages for p in own.picks)
        untimed = name in self._bench.reference.changes_state
        best = SPLIT if moves and (self._serving.insists or untimed) else best
        results = (
            f"{_LABELS[r]} {milliseconds(times[r])}" for r in sorted(times, key=times.__getitem__)
        )
        timed = (
            "it changes state, and so is not timed"
            if untimed
            else f"the whole takes {'; '.join(results)}"
        )
        return Pick(size, best, times[best], "; ".join([timed, *faults]))

    def _verify(self, names: Collection[str]) -> None:
        """Hold each picked route to the original, and pick again without those that fail."""
        checked = {(name, STORED) for name in names}
        while todo := {
            n: r for n in names for r in sorted(self._choices[n].routes) if (n, r) not in checked
        }:
            checked.update(todo.items())
            self._options.say("Verifying")
            for name, problem in self._problems(todo).items():
                self._wrong[name][todo[name]] = problem
                whole = self._choices[name].whole
                whole.picks = [self._pick(name, pick.size) for pick in whole.picks]

    def _problems(self, routes: Mapping[str, str]) -> dict[str, str]:
        firsts = {name: names[0] for names in self._model.graphs().values() for name in names}
        chosen = {first: routes.get(first, STORED) for first in firsts.values()}
        with contextlib.closing(self._assemble({n: [r] for n, r in chosen.items()})) as assembly:
            functions = {n: self._functions(assembly, n, [r])[r] for n, r in chosen.items()}

            def run(name: str, request: Request, timeout: float) -> Response:
                signature = self._model.signatures[name]
                results = functions[firsts[name]]([request[key] for key in signature.feeds])
                return dict(zip(signature.fetches, map(assembly.comparable, results), strict=True))

            model, tolerance = self._workshop.staged.model(), self._options.allowed_error
            found = self._bench.reference.check(
                model, run, tolerance, self._bench.scratch, elsewhere=True
            )
        problems = {firsts[c.name]: c.problems[0] for c in found.signatures if c.problems}
        if problems.keys() - routes.keys():  # Through the state that they share.
            return dict.fromkeys(routes, next(iter(problems.values())))
        return problems

    def _row_outputs(self, name: str) -> list[str]:
        signature = self._model.signatures[name]
        shapes, kept = declared_shapes(signature), list(signature.fetches)
        for request, answer in self._bench.reference.answers(name):
            sizes = {
                len(x)
                for key, x in request.items()
                if has_batch(shapes[key], x) or (shapes[key] or ())[:1] == (1,)
            }
            if len(sizes) == 1:
                kept = [key for key in kept if answer[key].shape[:1] == tuple(sizes)]
        return kept
