"""Where this process stands in the job that a scheduler started."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorlift._records.base import Record

CHIEF, WORKER, PARAMETER_SERVER, EVALUATOR = ROLES = ("chief", "worker", "ps", "evaluator")
UNKNOWN = ""  # An address that the roll call will bring.


@dataclass(frozen=True)
class Job(Record):
    """What the scheduler says. With no scheduler, this is worker 0 of an empty cluster.

    Attributes:
        scheduler: `TF_CONFIG`, `Slurm`, `Open MPI`, `SageMaker` or None.
        cluster: The `host:port` of each task, by role.
        environment: `TF_CONFIG`'s environment, or the name of the Slurm cluster.
        name: The job's name, if the scheduler gives one.
        role: `chief`, `worker`, `ps` or `evaluator`. A `master` is a `chief`.
        index: This task's number within its role.
        local_rank: Its number among the tasks that see the same GPUs.
        local_workers: How many tasks see those GPUs.
    """

    scheduler: str | None = None
    cluster: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    environment: str | None = None
    name: str | None = None
    role: str = WORKER
    index: int = 0
    local_rank: int = 0
    local_workers: int = 1


def tasks(job: Job, *roles: str) -> dict[tuple[str, int], str]:
    """The address of each task in these roles, in that order."""
    return {
        (role, index): address
        for role in roles
        for index, address in enumerate(job.cluster.get(role, ()))
    }


def trainers(job: Job) -> dict[tuple[str, int], str]:
    """The tasks that train, by rank."""
    return tasks(job, CHIEF, WORKER)


def describe(task: tuple[str, int], address: str = UNKNOWN) -> str:
    return f"{task[0]} {task[1]}" + (f" at {address}" if address else "")


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(address: str) -> bool:
    host = split_address(address)[0]
    return host in ("localhost", "::1") or host.startswith("127.")
