"""`doctor` and `launch` in the terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from tensorlift._report.text import plain, some

if TYPE_CHECKING:
    from tensorlift.runtime._doctor import Diagnosis
    from tensorlift.runtime._launch import Launch


def show_diagnosis(found: Diagnosis) -> Iterator[RenderableType]:
    yield plain("Versions", "bold")
    yield from (plain(f"  {name} {version}") for name, version in found.versions.items())
    yield plain("\nDevices", "bold")
    yield from (plain(f"  {device}") for device in found.devices)
    yield plain("\nCluster", "bold")
    job = found.job
    named = f" in the job {job.name}" if job.name else ""
    yield plain(
        f"  {job.role} {job.index}{named}, from {job.scheduler}" if job.scheduler else "  none"
    )
    for role, addresses in job.cluster.items():
        yield plain(f"  {role}: {some((address or 'not yet known' for address in addresses), 8)}")
    if found.hardware:
        yield plain(f"\nauto would choose the {found.hardware}, since {found.reason}.")
    if trial := found.test:
        yield plain(f"\nTest on {trial.replicas} replica{'s' * (trial.replicas > 1)}", "bold")
        yield from (plain(f"  {line}", "" if trial.passed else "red") for line in trial.checks)
    for problem in found.problems:
        yield plain(f"\nProblem: {problem.reason}", "red")
        yield plain(f"  {problem.remedy}")
    if found.passed:
        yield plain("\nNo problem was found.", "green")


def show_launch(launch: Launch) -> Iterator[RenderableType]:
    after = f" after {launch.restarts} restart{'s' * (launch.restarts > 1)}" * bool(launch.restarts)
    if launch.passed:
        yield plain(f"Every worker ended well{after}.", "green")
        return
    # The first is likely the cause, and the last is why restarting did not help.
    first, *later = launch.failures
    for failure, when in [(first, ""), *((last, after) for last in later[-1:])]:
        yield plain(f"\n{failure.describe()}{when}, so all were stopped.", "red")
        yield from (plain(f"  {line}") for line in failure.output)
