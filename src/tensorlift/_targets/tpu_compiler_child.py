"""The compiler's process: a JSON line with a module comes in, and one with figures goes out.

It runs as a script, so that neither TensorFlow nor tensorlift is loaded beside libtpu. The calls
that compile a module are private to JAX, and are made only here.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import sys
from typing import Any

_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000


def _leave_the_network() -> None:
    """The parent's settings stop every known call. Where Linux allows it, so does having no net."""
    unshare = ctypes.CDLL(None).unshare
    if unshare(_NEW_NETWORK):
        unshare(_NEW_NETWORK | _NEW_USER)


def _compile(device: Any, text: str) -> dict[str, Any]:
    from jax._src.interpreters import mlir
    from jaxlib import xla_client
    from jaxlib.mlir import ir

    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        devices, options = xla_client.DeviceList((device,)), xla_client.CompileOptions()
        executable = device.client.compile(module, devices, options)
    memory, costs = executable.get_compiled_memory_stats(), executable.cost_analysis()
    hlo = executable.hlo_modules()[0].to_string()
    layout = re.search(r"entry_computation_layout=\{(.*?->(\(.*?\}\)|\S*\}))\}", hlo)
    parts = ("argument", "output", "temp", "generated_code")
    return {
        **{part: getattr(memory, f"{part}_size_in_bytes") for part in parts},
        "flops": max(0, costs.get("flops", 0)),
        "bytes_accessed": max(0, costs.get("bytes accessed", 0)),
        "layout": layout[1] if layout else "->",
    }


def main(topology: str, megacore: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _leave_the_network()
    import jax
    from jax.experimental import topologies
    from jaxlib.mlir import ir

    joined = {"chip_config_name": "megacore"} if int(megacore) else {}
    device = topologies.get_topology_desc(topology, "tpu", **joined).devices[0]
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        try:
            answer = _compile(device, json.loads(line))
        except jax.errors.JaxRuntimeError as error:
            answer = {"error": str(error)[:2000]}
        except ir.MLIRError as error:
            answer = {"unreadable": " ".join(str(error).split())[:300]}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # libtpu is slow to shut down.
