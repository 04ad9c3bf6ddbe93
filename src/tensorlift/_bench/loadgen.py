"""Run a function under MLPerf's LoadGen, with far shorter runs than its rules ask for."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tensorlift._bench.settings import LATENCY_MS, OFFLINE, SERVER, SINGLE_STREAM, Trial

_RATES = {
    SINGLE_STREAM: "result_qps_with_loadgen_overhead",
    SERVER: "result_completed_samples_per_sec",
    OFFLINE: "result_samples_per_second",
}
_LEAST_QUERIES = 64  # What its rule for stopping early needs, for a 90th percentile.


def run(call: Callable[[], object], trial: Trial, clients: int, rate: float) -> dict[str, Any]:
    """`rate` is the server's target, and for the other scenarios what to expect."""
    import mlperf_loadgen as lg

    errors: list[Exception] = []

    def answer(identity: int) -> None:
        try:
            call()
        except Exception as error:  # LoadGen waits for every sample.
            errors.append(error)
        lg.QuerySamplesComplete([lg.QuerySampleResponse(identity, 0, 0)])

    with ThreadPoolExecutor(clients) as pool, tempfile.TemporaryDirectory() as logs:

        def issue(samples: Sequence[Any]) -> None:
            for sample in samples:
                if trial.scenario == SINGLE_STREAM:
                    answer(sample.id)
                else:
                    pool.submit(answer, sample.id)

        logging = lg.LogSettings()
        logging.enable_trace, logging.log_output.outdir = False, logs
        system = lg.ConstructSUT(issue, lambda: None)
        library = lg.ConstructQSL(1, 1, lambda _: None, lambda _: None)
        lg.StartTestWithLogSettings(
            system, library, _settings(lg, trial, rate), logging, f"{logs}/none"
        )
        lg.DestroyQSL(library)
        lg.DestroySUT(system)
        lines = Path(logs, "mlperf_log_detail.txt").read_text().splitlines()
    if errors:
        raise errors[0]
    entries = (json.loads(line.partition(" ")[2]) for line in lines if '"key": "result_' in line)
    found = {entry["key"]: entry["value"] for entry in entries}
    return {
        "valid": found["result_validity"] == "VALID",
        "samples_per_second": found[_RATES[trial.scenario or ""]],
        **{f"p{n}_ms": found[f"result_{n}.00_percentile_latency_ns"] / 1e6 for n in (50, 90, 99)},
    }


def _settings(lg: Any, trial: Trial, rate: float) -> Any:
    settings, kinds = lg.TestSettings(), lg.TestScenario
    scenarios = {SINGLE_STREAM: kinds.SingleStream, SERVER: kinds.Server, OFFLINE: kinds.Offline}
    settings.scenario, settings.mode = scenarios[trial.scenario or ""], lg.TestMode.PerformanceOnly
    settings.min_duration_ms = round(trial.seconds * 1e3)
    settings.min_query_count = _LEAST_QUERIES if trial.scenario == SINGLE_STREAM else 1
    settings.single_stream_expected_latency_ns = 0.5e9 / rate
    settings.server_target_qps = rate
    settings.server_target_latency_ns = round((trial.latency_ms or LATENCY_MS) * 1e6)
    settings.offline_expected_qps = 1.25 * rate  # A run that ends too soon is not valid.
    return settings
