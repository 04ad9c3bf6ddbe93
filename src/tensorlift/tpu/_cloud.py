"""Look a TPU up by name, and see whether its workers answer, within a time limit.

TensorFlow's resolver waits for ever on the metadata server, asks the API again at each use, and
needs the abandoned oauth2client. So it is only ever given the addresses that are found here.
"""

from __future__ import annotations

import http.client
import json
import os
import socket
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tensorlift._errors import InputError
from tensorlift.tpu._address import GRPC, PORT, Address

_Result = TypeVar("_Result")
_FAILURES = (OSError, http.client.HTTPException, ValueError, KeyError, TypeError)
_INSTEAD = f"give its {GRPC} addresses instead, or 'local' on the TPU's own machine."


@dataclass(frozen=True)
class Node:
    """What the Cloud TPU API says of a TPU. `workers` is a list of `grpc://` addresses."""

    workers: str
    slice_type: str
    created: str


def look_up(address: Address, timeout: float) -> Node:
    try:
        # The sockets' limit comes later than ours, and only ends a thread that was left behind.
        return _within(timeout, partial(_node, address, timeout + 5))
    except TimeoutError as error:
        raise InputError(
            f"Looking up the TPU {address} took more than {timeout:g} s. A name needs Google "
            f"Cloud's metadata server and TPU API. Allow more time, or {_INSTEAD}"
        ) from error


def knock(address: Address, workers: str, timeout: float) -> None:
    """TensorFlow would wait for a worker that is not there, and say nothing."""
    for worker in workers.split(","):
        host, _, port = worker.removeprefix(GRPC).partition(":")
        try:
            _within(timeout, partial(socket.create_connection, (host, int(port)), timeout)).close()
        except OSError as error:
            found = f"no answer in {timeout:g} s" if isinstance(error, TimeoutError) else error
            raise InputError(
                f"The TPU {address} cannot be reached at {worker}: {found}. Check that it runs "
                "TensorFlow's runtime, and that the firewall lets this machine in."
            ) from error


def _node(address: Address, timeout: float) -> Node:
    try:
        project = address.project or _ask_metadata("project/project-id", timeout)
        zone = address.zone or _ask_metadata("instance/zone", timeout).rpartition("/")[2]
        token = json.loads(_ask_metadata("instance/service-accounts/default/token", timeout))
        headers = {"Authorization": f"Bearer {token['access_token']}"}
    except _FAILURES as error:
        raise InputError(
            f"The TPU {address} is a name, which can be looked up only on a Google Cloud machine "
            f"with a service account. Asking the metadata server failed: {error}. "
            f"To skip the look-up, {_INSTEAD}"
        ) from error
    api = os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU") or "https://tpu.googleapis.com"
    path = urllib.parse.quote(f"projects/{project}/locations/{zone}/nodes/{address.target}")
    try:
        request = urllib.request.Request(f"{api.rstrip('/')}/v1/{path}", headers=headers)
        with urllib.request.urlopen(request, timeout=timeout) as response:
            node = json.load(response)
        if (state := node["state"]) == "READY":
            ends = node.get("networkEndpoints") or [node]
            workers = ",".join(f"{GRPC}{e['ipAddress']}:{e.get('port') or PORT}" for e in ends)
            return Node(workers, node.get("acceleratorType", ""), node.get("createTime", ""))
    except _FAILURES as error:
        raise InputError(_explain(error, address, f"{zone} of project {project}")) from error
    raise InputError(f"The TPU {address} is {state}, not READY. Wait for it, or start it again.")


def _explain(error: Exception, address: Address, place: str) -> str:
    status = error.code if isinstance(error, urllib.error.HTTPError) else None
    if status == 404:
        return (
            f"There is no TPU {address} in {place}. Check the name, or for one elsewhere give "
            f"projects/PROJECT/locations/ZONE/nodes/{address.target}."
        )
    if status in (401, 403):
        return (
            f"This machine may not look up the TPU {address} in {place}: {error}. Give its service "
            "account the role roles/tpu.viewer and the cloud-platform scope, and enable the API."
        )
    return f"The TPU API failed to describe {address}: {error!r}. Try again, or {_INSTEAD}"


def _ask_metadata(path: str, timeout: float) -> str:
    host = os.environ.get("GCE_METADATA_HOST") or os.environ.get("GCE_METADATA_IP")
    url = f"http://{host or 'metadata.google.internal'}/computeMetadata/v1/{path}"
    request = urllib.request.Request(url, headers={"Metadata-Flavor": "Google"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=timeout) as response:
        return str(response.read().decode())


def _within(timeout: float, job: Callable[[], _Result]) -> _Result:
    """A socket's own timeout covers neither finding the host nor an answer that trickles."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(timeout)
