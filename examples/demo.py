"""Convert ResNet-50 with the `tensorlift` command, and label real photos before and after."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

# TensorFlow imports JAX and libtpu where they are installed, and those would call out.
for name, value in {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_LOG_DIR": "disabled",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}.items():
    os.environ.setdefault(name, value)

import resnet50
import tensorflow as tf
from skimage import data

FOLDER = Path("build/demo")
PHOTOS = {
    "cat": data.chelsea,
    "coffee": data.coffee,
    "motorcycle": lambda: data.stereo_motorcycle()[0],
    "rocket": data.rocket,
}


def trained_or_seeded():
    try:
        return resnet50.download()
    except Exception as error:  # The hub's client raises its own errors, and its HTTP library's.
        print(f"Hugging Face cannot be reached ({type(error).__name__}).")
        print("Going on with seeded weights: the speed is real, and the labels mean nothing.")
        return None, [f"class {index}" for index in range(1000)]


def label(model, jpegs):
    answer = tf.saved_model.load(str(model)).signatures["serving_default"](jpegs=tf.constant(jpegs))
    return [name.decode() for name in answer["label"].numpy()]


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    original, converted, photos = FOLDER / "original", FOLDER / "resnet50" / "1", FOLDER / "photos"
    photos.mkdir(parents=True)
    jpegs = [tf.io.encode_jpeg(load()).numpy() for load in PHOTOS.values()]
    for name, jpeg in zip(PHOTOS, jpegs, strict=True):
        (photos / f"{name}.jpg").write_bytes(jpeg)

    print(f"Exporting ResNet-50 to {original}", flush=True)
    weights, labels = trained_or_seeded()
    resnet50.export(resnet50.build(weights), labels, original)

    arguments = ["convert", str(original), str(converted), "--samples", str(photos)]
    print("\n$ tensorlift", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "tensorlift", *arguments], check=True)

    before, after = label(original, jpegs), label(converted, jpegs)
    print(f"\n{'Photo':12}{'Before':28}After")
    for name, *results in zip(PHOTOS, before, after, strict=True):
        print(f"{name:12}" + "".join(f"{text:28}" for text in results))
    report = json.loads((converted / "assets.extra/tensorlift/report.json").read_text())
    (lap,) = report["signatures"][0]["timings"]
    print(f"\nMeasured speed-up, JPEG to label at batch 1: {lap['speedup']:.2f}x")
    if before != after:
        sys.exit("The labels differ.")


if __name__ == "__main__":
    main()
