"""Train a small SSD to find shapes, convert it for the CPU and a TPU, and score all three.

The detector follows Liu et al., "SSD: Single Shot MultiBox Detector", and is exported whole: JPEG
or PNG bytes go in, and boxes, scores, classes and a count come out.
"""

import shutil
from pathlib import Path

import common
import keras
import numpy as np
import shapes
import tensorflow as tf
from keras import layers
from shapes import CLASSES, SIZE, score, write_samples

FOLDER = Path("build/ssd")
# The anchors' sides, as fractions of the picture, on the feature map of each stride.
SCALES = {8: (0.15, 0.21), 16: (0.28, 0.36), 32: (0.45, 0.55)}
RATIOS = (0.6, 1.0, 1.6)
ANCHORS = np.concatenate(
    [shapes.anchors(SIZE // stride, scales, RATIOS) for stride, scales in SCALES.items()]
)
NEGATIVES_PER_POSITIVE = 3


def build(*, width=16, depth=2):
    """Pixels to a box code and class logits for each anchor, with `depth` convolutions a map."""
    keras.utils.set_random_seed(0)

    def unit(x, filters, stride=1):
        x = layers.Conv2D(filters, 3, stride, padding="same", use_bias=False)(x)
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))

    def head(x, anchors, numbers):
        return layers.Reshape((-1, numbers))(layers.Conv2D(anchors * numbers, 3, padding="same")(x))

    pixels = keras.Input((SIZE, SIZE, 3))
    x = unit(unit(pixels, width, 2), 2 * width, 2)
    codes, logits = [], []
    for scales in SCALES.values():
        for layer in range(depth):
            x = unit(x, 4 * width, 1 if layer else 2)
        codes.append(head(x, len(scales) * len(RATIOS), 4))
        logits.append(head(x, len(scales) * len(RATIOS), 1 + len(CLASSES)))
    return keras.Model(pixels, [layers.Concatenate(1)(codes), layers.Concatenate(1)(logits)])


def multibox_loss(model, pixels, boxes, classes):
    codes, logits = model(pixels, training=True)
    wanted_classes, wanted_codes = shapes.assign(ANCHORS, boxes, classes)
    errors = tf.nn.sparse_softmax_cross_entropy_with_logits(wanted_classes, logits)
    positive = wanted_classes > 0
    positives = tf.reduce_sum(tf.cast(positive, tf.int32), 1, keepdims=True)

    # Hard negative mining: nearly every anchor is background, so only the worst of those count.
    order = tf.argsort(tf.where(positive, 0.0, errors), direction="DESCENDING")
    hard = tf.argsort(order) < NEGATIVES_PER_POSITIVE * positives
    class_loss = tf.reduce_sum(tf.where(positive | hard, errors, 0.0))
    class_loss /= tf.cast(tf.reduce_sum(positives), tf.float32)
    return class_loss + shapes.box_loss(codes, wanted_codes, positive)


def train(model, steps=800):
    shapes.fit(model, multibox_loss, steps)


def export(model, path):
    def serve(images):
        codes, logits = model(shapes.preprocess(images))
        boxes = shapes.decode_boxes(codes, ANCHORS)
        return shapes.suppress(boxes[:, :, None], logits)

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serving_default", serve, [tf.TensorSpec([None], tf.string, "images")])
    archive.write_out(str(path), verbose=False)


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    original, samples = FOLDER / "original", FOLDER / "samples"
    model = build()
    train(model)
    export(model, original)
    write_samples(samples)

    flags = ("--samples", samples, "--batch-sizes", "1,8")
    common.convert(original, FOLDER / "cpu", *flags)
    common.convert(original, FOLDER / "tpu", "--target", "tpu-v5e", *flags)

    common.print_scores(FOLDER, "mAP at IoU 0.5", score)
    shapes.draw(common.load(FOLDER / "cpu"), FOLDER / "detections.png")
    print(f"\nThe CPU model's detections are drawn in {FOLDER / 'detections.png'}")


if __name__ == "__main__":
    main()
