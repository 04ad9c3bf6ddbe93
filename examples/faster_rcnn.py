"""Train a small Faster R-CNN to find shapes, convert it for the CPU and a TPU, and score all three.

The detector follows Ren et al., "Faster R-CNN": one network proposes regions, and a second
classifies and refines each from a crop of the features they share. It is exported whole: JPEG or
PNG bytes go in, and boxes, scores, classes and a count come out.
"""

import shutil
from pathlib import Path

import common
import keras
import shapes
import tensorflow as tf
from keras import layers
from shapes import CLASSES, SIZE, score, write_samples

FOLDER = Path("build/faster_rcnn")
STRIDE, SCALES, RATIOS = 8, (0.18, 0.28, 0.42), (0.6, 1.0, 1.6)
ANCHORS = shapes.anchors(SIZE // STRIDE, SCALES, RATIOS)
CROP = 7


def backbone(width, depth):
    """Pixels to one feature map, with `depth` convolutions at the last stride."""

    def unit(x, filters, stride):
        x = layers.Conv2D(filters, 3, stride, padding="same", use_bias=False)(x)
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))

    pixels = keras.Input((SIZE, SIZE, 3))
    x = unit(unit(pixels, width, 2), 2 * width, 2)
    for layer in range(depth):
        x = unit(x, 3 * width, 1 if layer else 2)
    return keras.Model(pixels, x, name="backbone")


def proposal_network(channels):
    """Features to a box code and an objectness logit for each anchor."""
    features = keras.Input((SIZE // STRIDE, SIZE // STRIDE, channels))
    x = layers.Conv2D(channels, 3, padding="same", activation="relu")(features)
    per_cell = len(SCALES) * len(RATIOS)
    codes = layers.Reshape((-1, 4))(layers.Conv2D(4 * per_cell, 1)(x))
    objectness = layers.Flatten()(layers.Conv2D(per_cell, 1)(x))
    return keras.Model(features, [codes, objectness], name="proposal_network")


def box_head(channels, units):
    """A region's crop to a box code for each class, and class logits."""
    crop = keras.Input((CROP, CROP, channels))
    x = layers.Flatten()(crop)
    for _ in range(2):
        x = layers.Dense(units, activation="relu")(x)
    outputs = [layers.Dense(4 * len(CLASSES))(x), layers.Dense(1 + len(CLASSES))(x)]
    return keras.Model(crop, outputs, name="box_head")


class FasterRCNN(keras.Model):
    def __init__(self, width, depth, candidates, proposals):
        super().__init__()
        self.backbone = backbone(width, depth)
        channels = self.backbone.output_shape[-1]
        self.proposal_network = proposal_network(channels)
        self.box_head = box_head(channels, 8 * width)
        self.candidates, self.proposals = candidates, proposals

    def propose(self, codes, objectness):
        """A fixed number of regions for each picture, padded with empty boxes."""
        scores, best = tf.math.top_k(tf.sigmoid(objectness), self.candidates)
        boxes = tf.gather(shapes.decode_boxes(codes, ANCHORS), best, batch_dims=1)

        def suppress(picture):
            kept, count = tf.raw_ops.NonMaxSuppressionV4(
                boxes=picture["boxes"],
                scores=picture["scores"],
                max_output_size=self.proposals,
                iou_threshold=0.7,
                score_threshold=0.0,
                pad_to_max_output_size=True,
            )
            real = tf.range(self.proposals) < count
            return tf.where(real[:, None], tf.gather(picture["boxes"], kept), 0.0)

        pictures = {"boxes": boxes, "scores": scores}
        return tf.map_fn(suppress, pictures, fn_output_signature=tf.TensorSpec((self.proposals, 4)))

    def classify(self, features, regions):
        """For each region, a box code for each class, and class logits."""
        count = regions.shape[1]
        owners = tf.range(tf.shape(regions)[0] * count) // count
        crops = tf.image.crop_and_resize(
            features, tf.reshape(regions, (-1, 4)), owners, (CROP, CROP)
        )
        codes, logits = self.box_head(crops)
        return (
            tf.reshape(codes, (-1, count, len(CLASSES), 4)),
            tf.reshape(logits, (-1, count, 1 + len(CLASSES))),
        )

    def call(self, pixels):
        features = self.backbone(pixels)
        regions = self.propose(*self.proposal_network(features))
        codes, logits = self.classify(features, regions)
        real = tf.reduce_any(regions > 0, -1, keepdims=True)
        background = tf.one_hot(0, 1 + len(CLASSES), 0.0, -1e4)
        return shapes.decode_boxes(codes, regions[:, :, None]), tf.where(real, logits, background)


def build(*, width=16, depth=3, candidates=256, proposals=24):
    """A detector that narrows its best `candidates` anchors down to `proposals` regions."""
    keras.utils.set_random_seed(0)
    model = FasterRCNN(width, depth, candidates, proposals)
    model(tf.zeros((1, SIZE, SIZE, 3)))
    return model


def joint_loss(model, pixels, boxes, classes):
    """Both stages' losses. No gradient flows through the proposals' coordinates."""
    features = model.backbone(pixels, training=True)
    codes, objectness = model.proposal_network(features)
    wanted, wanted_codes = shapes.assign(ANCHORS, boxes, classes, low=0.3, high=0.6)
    errors = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(wanted > 0, tf.float32), objectness)
    loss = shapes.masked_mean(errors, wanted > 0) + shapes.masked_mean(errors, wanted == 0)
    loss += shapes.box_loss(codes, wanted_codes, wanted > 0)

    # With the true boxes among its regions, the second stage has positives from the first step.
    proposed = model.propose(tf.stop_gradient(codes), tf.stop_gradient(objectness))
    regions = tf.concat([proposed, boxes], 1)
    codes, logits = model.classify(features, regions)
    wanted, wanted_codes = shapes.assign(regions, boxes, classes)
    codes = tf.gather(codes, tf.maximum(wanted - 1, 0), batch_dims=2)
    loss += tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(wanted, logits))
    return loss + shapes.box_loss(codes, wanted_codes, wanted > 0)


def train(model, steps=700):
    shapes.fit(model, joint_loss, steps)


def export(model, path):
    def serve(images):
        return shapes.suppress(*model(shapes.preprocess(images)))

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
