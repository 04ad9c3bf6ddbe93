"""Convert ResNet-50 with the `tensorlift` command, and label real photos before and after."""

import json
import shutil
import sys
from pathlib import Path

import common
import resnet50

FOLDER = Path("build/demo")


def trained_or_seeded():
    try:
        return resnet50.download()
    except Exception as error:  # The hub's client raises its own errors, and its HTTP library's.
        print(f"Hugging Face cannot be reached ({type(error).__name__}).")
        print("Going on with seeded weights: the speed is real, and the labels mean nothing.")
        return None, [f"class {index}" for index in range(1000)]


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    original, converted, photos = FOLDER / "original", FOLDER / "resnet50" / "1", FOLDER / "photos"
    jpegs = resnet50.write_samples(photos)

    print(f"Exporting ResNet-50 to {original}", flush=True)
    weights, labels = trained_or_seeded()
    resnet50.export(resnet50.build(weights), labels, original)

    common.convert(original, converted, "--samples", photos)

    before, after = resnet50.label(original, jpegs), resnet50.label(converted, jpegs)
    print(f"\n{'Photo':12}{'Before':28}After")
    for name, *results in zip(resnet50.PHOTOS, before, after, strict=True):
        print(f"{name:12}" + "".join(f"{text:28}" for text in results))
    report = json.loads((converted / "assets.extra/tensorlift/report.json").read_text())
    (lap,) = report["signatures"][0]["timings"]
    print(f"\nMeasured speed-up, JPEG to label at batch 1: {lap['speedup']:.2f}x")
    if before != after:
        sys.exit("The labels differ.")


if __name__ == "__main__":
    main()
