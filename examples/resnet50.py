"""Export ResNet-50 as people ordinarily do, convert it for the CPU and a TPU, and label photos.

JPEG bytes go in, and label strings come out. The weights are Microsoft's ImageNet ones, under
Apache-2.0, from https://huggingface.co/microsoft/resnet-50.
"""

import json
import shutil
from pathlib import Path

import common
import keras
import tensorflow as tf
from huggingface_hub import hf_hub_download
from keras import layers
from safetensors.numpy import load_file
from skimage import data

FOLDER = Path("build/resnet50")
PHOTOS = {
    "cat": data.chelsea,
    "coffee": data.coffee,
    "motorcycle": lambda: data.stereo_motorcycle()[0],
    "rocket": data.rocket,
}
REPOSITORY = "microsoft/resnet-50"
SIZE, CROP = 224, 0.875
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def download():
    """The trained weights by name, and the labels."""
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text("utf-8"))
    labels = [config["id2label"][str(index)].split(",")[0] for index in range(1000)]
    return load_file(hf_hub_download(REPOSITORY, "model.safetensors")), labels


def build(weights=None):
    """ResNet-50 v1.5, with seeded weights if none are given."""
    keras.utils.set_random_seed(0)

    def unit(x, name, filters, window, stride=1):
        if window > 1:
            x = layers.ZeroPadding2D(window // 2)(x)
        convolution = layers.Conv2D(filters, window, stride, use_bias=False)
        norm = layers.BatchNormalization(epsilon=1e-5)
        x = norm(convolution(x))
        if weights:
            convolution.set_weights([weights[f"{name}.convolution.weight"].transpose(2, 3, 1, 0)])
            parts = ("weight", "bias", "running_mean", "running_var")
            norm.set_weights([weights[f"{name}.normalization.{part}"] for part in parts])
        return x

    pixels = keras.Input((SIZE, SIZE, 3))
    x = layers.ReLU()(unit(pixels, "resnet.embedder.embedder", 64, 7, 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            name, width = f"resnet.encoder.stages.{stage}.layers.{block}", 64 << stage
            stride = 2 if stage and not block else 1
            y = layers.ReLU()(unit(x, f"{name}.layer.0", width, 1))
            y = layers.ReLU()(unit(y, f"{name}.layer.1", width, 3, stride))
            y = unit(y, f"{name}.layer.2", 4 * width, 1)
            x = layers.ReLU()(
                y + (x if block else unit(x, f"{name}.shortcut", 4 * width, 1, stride))
            )
    classifier = layers.Dense(1000, activation="softmax")
    model = keras.Model(pixels, classifier(layers.GlobalAveragePooling2D()(x)))
    if weights:
        classifier.set_weights([weights["classifier.1.weight"].T, weights["classifier.1.bias"]])
    return model


def decode(jpeg):
    image = tf.io.decode_jpeg(jpeg, channels=3)
    side = tf.cast(CROP * tf.cast(tf.reduce_min(tf.shape(image)[:2]), tf.float32), tf.int32)
    return tf.image.resize(tf.image.resize_with_crop_or_pad(image, side, side), (SIZE, SIZE))


def export(model, labels, path, with_score=False):
    ids = tf.range(len(labels), dtype=tf.int64)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(ids, labels), "unknown")

    def serve(jpegs):
        pixels = tf.map_fn(decode, jpegs, fn_output_signature=tf.TensorSpec((SIZE, SIZE, 3)))
        scores = model((pixels / 255 - MEAN) / DEVIATION)
        answer = {"label": table.lookup(tf.argmax(scores, 1))}
        return answer | ({"score": tf.reduce_max(scores, 1)} if with_score else {})

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.track(table)
    archive.add_endpoint("serving_default", serve, [tf.TensorSpec([None], tf.string, "jpegs")])
    archive.write_out(str(path), verbose=False)


def write_samples(path):
    """Write the photos into a folder, and return their bytes."""
    path.mkdir(parents=True)
    jpegs = [tf.io.encode_jpeg(load()).numpy() for load in PHOTOS.values()]
    for name, jpeg in zip(PHOTOS, jpegs, strict=True):
        (path / f"{name}.jpg").write_bytes(jpeg)
    return jpegs


def label(path, jpegs):
    return [name.decode() for name in common.load(path)(jpegs=tf.constant(jpegs))["label"].numpy()]


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    original, samples = FOLDER / "original", FOLDER / "samples"
    weights, labels = download()
    export(build(weights), labels, original)
    jpegs = write_samples(samples)

    common.convert(original, FOLDER / "cpu", "--samples", samples)
    common.convert(original, FOLDER / "tpu", "--target", "tpu-v5e", "--samples", samples)

    print()
    for name in ("original", "cpu", "tpu"):
        print(f"{name:10}{', '.join(label(FOLDER / name, jpegs))}")


if __name__ == "__main__":
    main()
