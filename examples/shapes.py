"""A generated detection task, and the box arithmetic that both detectors use.

Pictures of mixed sizes hold one to four coloured shapes. A box is (top, left, bottom, right), as
fractions of its picture. Classes count from 1; 0 is the background, or padding.
"""

import contextlib
import io
import itertools
from pathlib import Path

import common
import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

CLASSES = ("circle", "square", "triangle")
SIZE = 128  # The side of the square that the detectors resize a picture to.
MOST_SHAPES, MOST_DETECTIONS = 4, 10
TRAINING, HELD_OUT, SAMPLES = range(3)  # A seed for each use.
CODE_SCALE = (10.0, 10.0, 5.0, 5.0)


def paint(random):
    """One picture as a JPEG or PNG file, with its boxes and classes padded to MOST_SHAPES."""
    height, width = random.integers(128, 225, 2)
    ground = random.integers(0, 70, 3) + random.integers(0, 40, (height // 8, width // 8, 3))
    picture = Image.fromarray(ground.astype(np.uint8)).resize((width, height), Image.BILINEAR)
    pen = ImageDraw.Draw(picture)
    boxes, classes = np.zeros((MOST_SHAPES, 4), np.float32), np.zeros(MOST_SHAPES, np.int32)
    for index in range(MOST_SHAPES):
        side = int(random.uniform(0.2, 0.5) * min(height, width))
        top, left = random.integers((height - side, width - side))
        bottom, right = top + side, left + side
        box = np.divide((top, left, bottom, right), (height, width, height, width))
        if ((box[:2] < boxes[:, 2:]) & (boxes[:, :2] < box[2:])).all(axis=1).any():
            continue  # It would cover part of another shape.
        kind = random.integers(len(CLASSES))
        colour = tuple(random.permutation(random.integers((170, 0, 0), 256)))
        match CLASSES[kind]:
            case "circle":
                pen.ellipse((left, top, right, bottom), colour)
            case "square":
                pen.rectangle((left, top, right, bottom), colour)
            case "triangle":
                pen.polygon([(left, bottom), (left + side // 2, top), (right, bottom)], colour)
        boxes[index], classes[index] = box, kind + 1
    file = io.BytesIO()
    picture.save(file, "PNG" if random.random() < 0.25 else "JPEG", compress_level=1)
    return file.getvalue(), boxes, classes


def pictures(seed, count=None):
    """`count` results of `paint`, or an endless supply."""
    random = np.random.default_rng(seed)
    return itertools.islice((paint(random) for _ in itertools.count()), count)


def write_samples(path, count=16):
    """A folder of pictures for `--samples`."""
    Path(path).mkdir(parents=True, exist_ok=True)
    for index, (file, _, _) in enumerate(pictures(SAMPLES, count)):
        suffix = "png" if file.startswith(b"\x89PNG") else "jpg"
        Path(path, f"{index:02}.{suffix}").write_bytes(file)


def preprocess(files):
    """Image files, string[batch], as pixels from -1 to 1, float[batch, SIZE, SIZE, 3]."""

    def decode(file):
        image = tf.io.decode_image(file, channels=3, expand_animations=False)
        return tf.image.resize(image, (SIZE, SIZE))

    return tf.map_fn(decode, files, fn_output_signature=tf.TensorSpec((SIZE, SIZE, 3))) / 127.5 - 1


def fit(model, loss, steps):
    """Minimise `loss(model, pixels, boxes, classes)` on pictures that never repeat."""
    signature = (
        tf.TensorSpec((), tf.string),
        tf.TensorSpec((MOST_SHAPES, 4)),
        tf.TensorSpec((MOST_SHAPES,), tf.int32),
    )
    stream = tf.data.Dataset.from_generator(lambda: pictures(TRAINING), output_signature=signature)
    batches = stream.batch(16, drop_remainder=True)
    batches = batches.map(lambda files, boxes, classes: (preprocess(files), boxes, classes))
    common.fit(model, loss, batches, steps=steps, rate=3e-3)


def anchors(cells, scales, ratios):
    """A box of each scale and aspect ratio around each cell of a square feature map."""
    centres = (np.arange(cells) + 0.5) / cells
    halves = [(s / r**0.5 / 2, s * r**0.5 / 2) for s in scales for r in ratios]
    boxes = [(y - h, x - w, y + h, x + w) for y in centres for x in centres for h, w in halves]
    return np.array(boxes, np.float32)


def centre_and_size(boxes):
    return (boxes[..., :2] + boxes[..., 2:]) / 2, tf.maximum(boxes[..., 2:] - boxes[..., :2], 1e-3)


def encode_boxes(boxes, references):
    """The shifts and log scales that turn `references` into `boxes`."""
    (centre, size), (origin, unit) = centre_and_size(boxes), centre_and_size(references)
    return tf.concat([(centre - origin) / unit, tf.math.log(size / unit)], -1) * CODE_SCALE


def decode_boxes(codes, references):
    """The inverse of `encode_boxes`, clipped to the picture."""
    origin, unit = centre_and_size(references)
    shift, scale = tf.split(codes / CODE_SCALE, 2, axis=-1)
    centre, size = origin + shift * unit, tf.exp(scale) * unit
    return tf.clip_by_value(tf.concat([centre - size / 2, centre + size / 2], -1), 0.0, 1.0)


def intersection_over_union(first, second):
    """For [..., m, 4] and [..., n, 4], the overlap of every pair: [..., m, n]."""

    def area(start, end):
        return tf.reduce_prod(tf.maximum(end - start, 0.0), -1)

    start, end = tf.split(first[..., :, None, :], 2, axis=-1)
    other_start, other_end = tf.split(second[..., None, :, :], 2, axis=-1)
    shared = area(tf.maximum(start, other_start), tf.minimum(end, other_end))
    return tf.math.divide_no_nan(shared, area(start, end) + area(other_start, other_end) - shared)


def assign(references, boxes, classes, *, low=0.5, high=0.5):
    """The class and box code that each reference box should predict.

    One that overlaps a shape by `high`, or better than any other reference does, takes that shape.
    One that overlaps none by `low` is background. The rest get class -1, to be ignored.
    """
    overlaps = intersection_over_union(references, boxes)
    closest = (overlaps == tf.reduce_max(overlaps, 1, keepdims=True)) & (overlaps > 0)
    overlaps += tf.cast(closest, tf.float32)
    best, overlap = tf.argmax(overlaps, 2), tf.reduce_max(overlaps, 2)
    unmatched = tf.where(overlap < low, 0, -1)
    wanted = tf.where(overlap >= high, tf.gather(classes, best, batch_dims=1), unmatched)
    return wanted, encode_boxes(tf.gather(boxes, best, batch_dims=1), references)


def masked_mean(values, mask):
    weights = tf.cast(mask, tf.float32)
    return tf.math.divide_no_nan(tf.reduce_sum(values * weights), tf.reduce_sum(weights))


def box_loss(codes, wanted, positive):
    """Smooth L1, summed over a box's four numbers and averaged over the positive boxes."""
    error = tf.abs(codes - wanted)
    smooth = tf.where(error < 1, error**2 / 2, error - 0.5)
    return masked_mean(tf.reduce_sum(smooth, -1), positive)


def suppress(boxes, logits):
    """Detections from boxes [batch, n, 1 or classes, 4] and logits [batch, n, 1 + classes]."""
    found = tf.image.combined_non_max_suppression(
        boxes,
        tf.nn.softmax(logits)[..., 1:],
        max_output_size_per_class=MOST_DETECTIONS,
        max_total_size=MOST_DETECTIONS,
        iou_threshold=0.45,
        score_threshold=0.05,
    )
    real = tf.sequence_mask(found.valid_detections, MOST_DETECTIONS)
    return {
        "boxes": found.nmsed_boxes,
        "scores": found.nmsed_scores,
        "classes": tf.where(real, tf.cast(found.nmsed_classes, tf.int32) + 1, 0),
        "count": found.valid_detections,
    }


def detect(signature, files):
    """For each file, a list of (box, class, score)."""
    for start in range(0, len(files), 8):
        answer = signature(images=tf.constant(files[start : start + 8]))
        columns = (answer[key].numpy().tolist() for key in ("count", "boxes", "classes", "scores"))
        for count, *found in zip(*columns, strict=True):
            yield list(zip(*found, strict=True))[:count]


def score(signature, count=256):
    """COCO's mean average precision at an IoU of 0.5, on held-out pictures."""

    def index(rows):
        notes = []
        for image, row in enumerate(rows):
            for (top, left, bottom, right), kind, confidence in row:
                width, height = right - left, bottom - top
                ids = {"id": len(notes) + 1, "image_id": image, "category_id": kind}
                place = {"bbox": [left, top, width, height], "area": width * height}
                notes.append(ids | place | {"score": confidence, "iscrowd": 0})
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image} for image in range(count)],
            "categories": [{"id": kind + 1} for kind in range(len(CLASSES))],
            "annotations": notes,
        }
        coco.createIndex()
        return coco

    held_out = list(pictures(HELD_OUT, count))
    truth = [
        [(box, kind, 1.0) for box, kind in zip(boxes, classes, strict=True) if kind]
        for _, boxes, classes in held_out
    ]
    found = list(detect(signature, [file for file, _, _ in held_out]))
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints at every step.
        evaluation = COCOeval(index(truth), index(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[1])


def draw(signature, path):
    """Write a PNG of eight held-out pictures, with the confident detections drawn on them."""
    files = [file for file, _, _ in pictures(HELD_OUT, 8)]
    sheet = Image.new("RGB", (4 * 232, 2 * 232), "white")
    for index, (file, found) in enumerate(zip(files, detect(signature, files), strict=True)):
        picture = Image.open(io.BytesIO(file))
        pen = ImageDraw.Draw(picture)
        for box, kind, confidence in found:
            if confidence >= 0.5:
                top, left, bottom, right = np.multiply(box, (picture.height, picture.width) * 2)
                pen.rectangle((left, top, right, bottom), outline="white")
                label = f"{CLASSES[kind - 1]} {confidence:.2f}"
                pen.text((left, max(top - 12, 0)), label, stroke_width=1, stroke_fill="black")
        sheet.paste(picture, (index % 4 * 232 + 4, index // 4 * 232 + 4))
    sheet.save(path)
