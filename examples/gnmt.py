"""Train a small GNMT to spell out numbers, convert it for the CPU and a TPU, and score all three.

The translator follows Wu et al., "Google's Neural Machine Translation System", and is exported
whole, beam search included: "4 0 2" goes in, and "four hundred two" comes out.
"""

import itertools
import random
import shutil
import warnings
import zlib
from pathlib import Path

import common
import keras
import sacrebleu
import tensorflow as tf
from keras import layers

FOLDER = Path("build/gnmt")
ONES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
ONES += ("ten", "eleven", "twelve", "thirteen", "fourteen")
ONES += ("fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
POWERS = {"million": 10**6, "thousand": 1000, "hundred": 100}
PAD, UNKNOWN, START, END = range(4)
SOURCE = ("<pad>", "<unk>", *"0123456789")
TARGET = ("<pad>", "<unk>", "<s>", "</s>", *ONES, *TENS, *POWERS)
MOST_DIGITS, MOST_WORDS = 9, 16
LENGTH_PENALTY = 0.6


def spell(number):
    if number < 20:
        return [ONES[number]]
    for name, power in POWERS.items():
        if number >= power:
            rest = number % power
            return [*spell(number // power), name, *(spell(rest) if rest else [])]
    return [TENS[number // 10 - 2], *(spell(number % 10) if number % 10 else [])]


def pairs(*, held_out):
    """Endless (digits, words) sentences. A tenth of the numbers from 100 up are held out."""
    generator = random.Random(held_out)
    while True:
        # Zeros and ones make the irregular cases, so they are drawn more often.
        digits = generator.choices("0001123456789", k=generator.randint(1, MOST_DIGITS))
        number = int("".join(digits))
        if held_out == (number >= 100 and zlib.crc32(b"%d" % number) % 10 == 0):
            yield " ".join(str(number)), " ".join(spell(number))


class GNMT(keras.Model):
    def __init__(self, width, depth, beams):
        super().__init__()
        self.width, self.beams = width, beams
        self.source_embedding = layers.Embedding(len(SOURCE), width)
        self.both_ways = layers.Bidirectional(layers.LSTM(width // 2, return_sequences=True))
        self.encoder = [layers.LSTM(width, return_sequences=True) for _ in range(depth - 1)]
        self.query, self.key = layers.Dense(width), layers.Dense(width, use_bias=False)
        self.attention = layers.AdditiveAttention()
        self.target_embedding = layers.Embedding(len(TARGET), width)
        self.decoder = [layers.LSTMCell(width) for _ in range(depth)]
        self.classifier = layers.Dense(len(TARGET))

    def encode(self, source):
        """What the decoder attends to: values, their keys, and which of them are not padding."""
        mask = source != PAD
        # Keras warns that an LSTM does not hand its mask on. Each is given the mask here.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            x = self.both_ways(self.source_embedding(source), mask=mask)
            for layer in self.encoder:
                x += layer(x, mask=mask)
        return x, self.key(x), mask

    def first_state(self, rows):
        """The attention's context, and each decoder layer's two LSTM states."""
        zeros = tf.zeros((rows, self.width))
        return zeros, [[zeros, zeros] for _ in self.decoder]

    def decode(self, words, state, memory):
        """One step: the logits of the word after `words`, and the next state."""
        (context, cells), (values, keys, mask) = state, memory
        x, bottom = self.decoder[0](tf.concat([self.target_embedding(words), context], 1), cells[0])
        context = self.attention([self.query(x)[:, None], values, keys], mask=[None, mask])[:, 0]
        updated = [bottom]
        for layer, cell in zip(self.decoder[1:], cells[1:], strict=True):
            y, cell = layer(tf.concat([x, context], 1), cell)
            x += y
            updated.append(cell)
        return self.classifier(x), (context, updated)

    def call(self, source, previous):
        """The logits of each next word, given the true words before it."""
        memory, state, logits = self.encode(source), self.first_state(tf.shape(source)[0]), []
        for words in tf.unstack(previous, axis=1):
            step, state = self.decode(words, state, memory)
            logits.append(step)
        return tf.stack(logits, 1)

    def search(self, source):
        """Beam search: each sentence's best words, int[batch, MOST_WORDS], and their score."""
        batch, beams = tf.shape(source)[0], self.beams
        memory = [tf.repeat(part, beams, axis=0) for part in self.encode(source)]
        only_pad = tf.one_hot(PAD, len(TARGET), 0.0, -1e9)

        def ended(words):
            return tf.reduce_any(words == END, 2)

        def unfinished(step, words, *_):
            return (step < MOST_WORDS) & ~tf.reduce_all(ended(words))

        def extend(step, words, last, totals, scores, state):
            logits, state = self.decode(tf.reshape(last, [-1]), state, memory)
            chances = tf.reshape(tf.nn.log_softmax(logits), (batch, beams, len(TARGET)))
            # A beam that has ended keeps its score, and goes on with padding.
            totals = totals[..., None] + tf.where(ended(words)[..., None], only_pad, chances)
            lengths = tf.reduce_sum(tf.cast(words > END, tf.float32), 2, keepdims=True) + 1
            scores = totals / ((5 + lengths) / 6) ** LENGTH_PENALTY
            scores, best = tf.math.top_k(tf.reshape(scores, (batch, beams * len(TARGET))), beams)
            totals = tf.gather(tf.reshape(totals, (batch, beams * len(TARGET))), best, batch_dims=1)

            parents, last = best // len(TARGET), best % len(TARGET)
            words = tf.gather(words, parents, batch_dims=1)
            words = tf.where(tf.range(MOST_WORDS) == step, last[..., None], words)
            rows = tf.reshape(parents + beams * tf.range(batch)[:, None], [-1])
            state = tf.nest.map_structure(lambda part: tf.gather(part, rows), state)
            return step + 1, words, last, totals, scores, state

        words, last = tf.fill((batch, beams, MOST_WORDS), PAD), tf.fill((batch, beams), START)
        # The beams start out alike, so all but one are ruled out.
        totals = tf.tile(tf.one_hot([0], beams, 0.0, -1e9), (batch, 1))
        start = (0, words, last, totals, totals, self.first_state(batch * beams))
        _, words, _, _, scores, _ = tf.while_loop(unfinished, extend, start)
        return words[:, 0], scores[:, 0]


def build(*, width=64, depth=3, beams=4):
    """A translator with `depth` LSTM layers in its encoder, and as many in its decoder."""
    keras.utils.set_random_seed(0)
    model = GNMT(width, depth, beams)
    model(tf.ones((1, 1), tf.int32), tf.ones((1, 1), tf.int32))
    return model


def word_loss(model, source, target):
    logits = model(source, target[:, :-1])
    errors = tf.nn.sparse_softmax_cross_entropy_with_logits(target[:, 1:], logits)
    return tf.reduce_mean(errors[target[:, 1:] != PAD])


def train(model, steps=2000):
    def examples():
        for digits, words in pairs(held_out=False):
            target = [START, *map(TARGET.index, words.split()), END]
            yield list(map(SOURCE.index, digits.split())), target

    ids = tf.TensorSpec([None], tf.int32)
    stream = tf.data.Dataset.from_generator(examples, output_signature=(ids, ids))
    batches = stream.padded_batch(32, ([MOST_DIGITS], [MOST_WORDS]), drop_remainder=True)
    common.fit(model, word_loss, batches, steps=steps, rate=1e-2)


def export(model, path):
    def table(keys, values, default):
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)

    to_id = table(SOURCE, tf.range(len(SOURCE)), UNKNOWN)
    to_word = table(tf.range(END + 1, len(TARGET)), TARGET[END + 1 :], "")

    def serve(sentences):
        source = tf.ragged.map_flat_values(to_id.lookup, tf.strings.split(sentences))
        words, scores = model.search(source.to_tensor(PAD))
        text = tf.strings.reduce_join(to_word.lookup(words), axis=1, separator=" ")
        return {"translation": tf.strings.strip(text), "score": scores}

    archive = keras.export.ExportArchive()
    for resource in (model, to_id, to_word):
        archive.track(resource)
    archive.add_endpoint("serving_default", serve, [tf.TensorSpec([None], tf.string, "sentences")])
    archive.write_out(str(path), verbose=False)


def translate(signature, sentences):
    for start in range(0, len(sentences), 8):
        answer = signature(sentences=tf.constant(sentences[start : start + 8]))
        yield from (text.decode() for text in answer["translation"].numpy())


def score(signature, count=512):
    """BLEU, from 0 to 100, on numbers that training never saw."""
    sentences, references = zip(*itertools.islice(pairs(held_out=True), count), strict=True)
    return sacrebleu.corpus_bleu(list(translate(signature, sentences)), [references]).score


def write_samples(path, count=32):
    """A text file for `--samples`, with a sentence on each line."""
    lines = (f"{digits}\n" for digits, _ in itertools.islice(pairs(held_out=False), count))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(lines), "utf-8")


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    original, samples = FOLDER / "original", FOLDER / "samples.txt"
    model = build()
    train(model)
    export(model, original)
    write_samples(samples)

    flags = ("--samples", samples, "--batch-sizes", "1,8")
    lengths = ("--length-buckets", "4,8,12", "--pad-value", PAD)
    common.convert(original, FOLDER / "cpu", *flags)
    common.convert(original, FOLDER / "tpu", "--target", "tpu-v5e", *flags, *lengths)

    common.print_scores(FOLDER, "BLEU", score)
    (words,) = translate(common.load(FOLDER / "cpu"), ["7 0 1 3 2 4 5"])
    print(f"\nThe CPU model reads 7 0 1 3 2 4 5 as: {words}")


if __name__ == "__main__":
    main()
