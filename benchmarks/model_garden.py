"""Convert the detectors that `model_garden_export.py` wrote, and time them against the originals.

Usage: model_garden.py FOLDER [NAME ...]. It takes most of an hour, on an idle machine.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from serving import CallableOptions, Served, tensorlift, tf
from skimage import data

NAMES = ("retinanet", "garden_faster_rcnn")
ROUNDS = 3


def first_answer(path, image):
    """A call on the image, and how long the first one after loading took."""
    model = Served(path)
    (feed,) = (info.name for info in model.signature.inputs.values())
    fetches = [info.name for info in model.signature.outputs.values()]
    start = time.perf_counter()
    call = model.session._make_callable_from_options(CallableOptions(feed=[feed], fetch=fetches))
    call(image)
    return lambda: call(image), time.perf_counter() - start


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def on_the_cpu(original, output, photo, *flags):
    _, converting = tensorlift("convert", original, output, "--samples", photo, *flags)
    image = np.array([photo.read_bytes()], object)
    (before, slow), (after, fast) = (first_answer(path, image) for path in (original, output))
    speedup = statistics.median(seconds(before) / seconds(after) for _ in range(ROUNDS))
    return f"{converting:.0f} s | {speedup:.2f}x; first answer {slow:.0f} s -> {fast:.0f} s"


def on_a_tpu(original, output, photo):
    report, converting = tensorlift(
        "convert", original, output, "--samples", photo, "--target", "tpu-v5e"
    )
    ops = [op for stage in report["plan"]["signatures"][0]["stages"] for op in stage["ops"]]
    convolutions = [op["reason"] is None for op in ops if "Conv" in op["op"]]
    share = f"{sum(convolutions)} of {len(convolutions)} convolutions on the device"
    return f"{converting:.0f} s | {share}"


def main(folder, *names):
    print("| Model | For | Converting | Result |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        photo = Path(scratch, "astronaut.jpg")
        photo.write_bytes(tf.io.encode_jpeg(data.astronaut()).numpy())
        for name in names or NAMES:
            original, output = Path(folder, name), Path(scratch, name)
            print(f"| {name} | CPU | {on_the_cpu(original, output / 'cpu', photo)} |", flush=True)
            compiled = on_the_cpu(original, output / "xla", photo, "--xla")
            print(f"| {name} | CPU, `--xla` | {compiled} |", flush=True)
            print(f"| {name} | v5e | {on_a_tpu(original, output / 'tpu', photo)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
