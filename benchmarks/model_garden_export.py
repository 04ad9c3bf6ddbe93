"""Export two Model Garden detectors with seeded random weights: image bytes in, boxes out.

Both take a batch of any size, but its images must be equal in size: they are stacked, then resized.

Model Garden needs an older TensorFlow, so this runs in an environment of its own. The requirements
list what the export imports, which is far less than what Model Garden declares; hence `--no-deps`.

    uv venv --python 3.11 build/garden-env
    uv pip install --python build/garden-env --no-deps -r benchmarks/model_garden_requirements.txt
    build/garden-env/bin/python benchmarks/model_garden_export.py build/garden
"""

import argparse
import os
from pathlib import Path

SIZE = 384
EXPERIMENTS = {
    "retinanet": "retinanet_mobile_coco",
    "garden_faster_rcnn": "fasterrcnn_resnetfpn_coco",
}


def export(experiment: str, path: Path) -> None:
    import tf_keras
    from official.core import exp_factory
    from official.vision.serving import export_saved_model_lib

    tf_keras.backend.clear_session()
    tf_keras.utils.set_random_seed(0)
    config = exp_factory.get_exp_config(experiment)
    model = config.task.model
    model.input_size = [SIZE, SIZE, 3]
    if model.backbone.type == "resnet":
        model.backbone.resnet.model_id = 18
    export_saved_model_lib.export_inference_graph(
        input_type="image_bytes",
        batch_size=None,
        input_image_size=[SIZE, SIZE],
        params=config,
        checkpoint_path=None,
        export_dir=str(path),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="gains a SavedModel for each detector")
    folder = parser.parse_args().folder

    # Without this, Google's client libraries ask the cloud metadata address for credentials.
    os.environ.setdefault("NO_GCE_CHECK", "true")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    for name, experiment in EXPERIMENTS.items():
        print(f"Exporting {experiment} to {folder / name}", flush=True)
        export(experiment, folder / name)


if __name__ == "__main__":
    main()
