"""Read `TF_CONFIG`, as TensorFlow, Kubeflow, Vertex AI and Ray Train write it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tensorlift._errors import InputError
from tensorlift.runtime._job import (
    CHIEF,
    EVALUATOR,
    PARAMETER_SERVER,
    ROLES,
    WORKER,
    Job,
    is_loopback,
)

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
_ADDRESS = re.compile(r"(?:grpc://)?((?:\[[^\]\s]+\]|[^\s:/]+):(\d{1,5}))")


def write(addresses: Sequence[str], index: int, name: str) -> str:
    task = {"type": WORKER, "index": index}
    return json.dumps({"cluster": {WORKER: addresses}, "task": task, "job": {"job_name": name}})


def read(environ: Mapping[str, str]) -> Job | None:
    text = environ.get("TF_CONFIG", "").lstrip("\ufeff").strip()
    try:
        config = _mapping(json.loads(text or "{}"), "it")
    except json.JSONDecodeError as error:
        raise _fault(f"it is not JSON ({error})") from error
    if "sparseCluster" in config and not config.get("cluster"):
        raise InputError(
            "TF_CONFIG has a sparseCluster, which hides the workers from each other. "
            "Set enableDynamicWorker to false in the TFJob."
        )
    cluster = _cluster(_mapping(config.get("cluster"), "its cluster"))
    if not cluster:
        return None
    role, index = _task(_mapping(config.get("task"), "its task"), cluster)
    if PARAMETER_SERVER in cluster:
        cluster, role, index = _with_a_coordinator(cluster, role, index)
    details = config.get("job")
    name = details.get("job_name") if isinstance(details, dict) else details
    training = [*cluster.get(CHIEF, ()), *cluster.get(WORKER, ())]
    seat = (0, 1)
    if role in (CHIEF, WORKER) and all(map(is_loopback, training)):
        seat = (training.index(cluster[role][index]), len(training))
    return Job("TF_CONFIG", cluster, config.get("environment"), name, role, index, *seat)


def _cluster(given: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    cluster: dict[str, tuple[str, ...]] = {}
    for key, listed in given.items():
        if isinstance(listed, dict) and set(listed) == set(map(str, range(len(listed)))):
            listed = [listed[str(index)] for index in range(len(listed))]
        if listed is not None and not isinstance(listed, list):
            raise _fault(f"the cluster's {key!r} is not a list of addresses")
        if listed:
            role = _role(key)
            cluster[role] = (*cluster.get(role, ()), *map(_address, listed))
    if len(cluster.get(CHIEF, ())) > 1:
        raise _fault("it has more than one chief or master")
    addresses = [address for listed in cluster.values() for address in listed]
    if twice := {address for address in addresses if addresses.count(address) > 1}:
        raise _fault(f"it lists {min(twice)} twice")
    return cluster


def _task(task: Mapping[str, Any], cluster: Mapping[str, Sequence[str]]) -> tuple[str, int]:
    if "type" not in task:
        if sum(map(len, cluster.values())) > 1:
            raise _fault("it has no task, which says which of the addresses is this process")
        return next(iter(cluster)), 0
    role, index = _role(task["type"]), task.get("index", 0)
    count = len(cluster.get(role, ()))
    # An evaluator needs no address, and is often left out of the cluster.
    if not str(index).isdecimal() or (int(index) >= count and role != EVALUATOR):
        raise _fault(f"its task is {role} {index!r}, but the cluster has {count} in that role")
    return role, int(index)


def _with_a_coordinator(
    cluster: dict[str, tuple[str, ...]], role: str, index: int
) -> tuple[dict[str, tuple[str, ...]], str, int]:
    """With parameter servers one task hands out the steps. If none is named, worker 0 does."""
    workers = cluster.get(WORKER, ())
    if len(workers) < (1 if CHIEF in cluster else 2):
        raise _fault("parameter servers need a chief and at least one worker besides")
    if CHIEF in cluster:
        return cluster, role, index
    if role == WORKER:
        role, index = (WORKER, index - 1) if index else (CHIEF, 0)
    return cluster | {CHIEF: workers[:1], WORKER: workers[1:]}, role, index


def _role(given: object) -> str:
    role = str(given).lower()
    if role not in (*ROLES, "master"):
        raise _fault(f"the role {given!r} is none of {', '.join(ROLES)} and master")
    return CHIEF if role == "master" else role


def _address(given: object) -> str:
    match = _ADDRESS.fullmatch(str(given).strip())
    if not match or not 0 < int(match[2]) < 1 << 16:
        raise _fault(f"the address {given!r} is not host:port")
    return match[1]


def _mapping(value: Any, what: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise _fault(f"{what} is not a JSON object")
    return value or {}


def _fault(cause: str) -> InputError:
    return InputError(f"Cannot use TF_CONFIG: {cause}. Unset it, or give it this form: {_EXAMPLE}")
