import gc
import shutil
import tempfile
import uuid

import keras
import numpy as np
import pytest
import tensorflow as tf

from tensorlift import InputError, checkpoint, ops, storage

X = np.random.default_rng(0).normal(size=(8, 3)).astype("f")
ROWS = tf.TensorSpec([None, 3])


class Scale(tf.Module):
    """Doubles its answer when training."""

    def __init__(self, factor=3.0):
        self.factor = tf.Variable(factor, name="factor")
        self.offset = tf.Variable(1.0, name="offset")
        self.regularization_losses = [lambda: self.factor**2, lambda: self.offset**2]

    def __call__(self, x, training=False):
        return x * self.factor * (2.0 if training else 1.0)

    def shift(self, inputs):
        return {"moved": inputs["x"] + inputs["by"] * self.offset}


class Outer(tf.Module):
    def __init__(self, inner):
        self.inner, self.gain = inner, tf.Variable(1.0)

    def __call__(self, x, training=False):
        return self.inner(x * self.gain, training=training)


class Words(tf.Module):
    """A table and a file that are both read from disk."""

    def __init__(self, file):
        lines = tf.lookup.TextFileInitializer(file, tf.string, -2, tf.int64, -1)
        self.tables = [tf.lookup.StaticHashTable(lines, -1)]
        self.file = tf.saved_model.Asset(file)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def __call__(self, words):
        return self.tables[0].lookup(words), tf.io.read_file(self.file)


@pytest.fixture(scope="module")
def scale(tmp_path_factory):
    path, module = tmp_path_factory.mktemp("modules") / "a b [1]" / "scale", Scale()
    shift = (module.shift, {"x": ROWS, "by": tf.TensorSpec([])})
    ops.export_module(module, path, inputs=ROWS, signatures={"shift": shift})
    return path


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A compiled Keras model with a frozen layer, a regularizer, batch statistics and dropout."""
    model = keras.Sequential(
        [
            keras.Input([3]),
            keras.layers.Dense(4, trainable=False, kernel_regularizer="l1"),
            keras.layers.Dense(4, kernel_regularizer=keras.regularizers.L2(0.5)),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.5),
        ]
    )
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_weights)
    path = tmp_path_factory.mktemp("modules") / "encoder"
    ops.export_module(model, path)
    return model, path


def test_the_export_follows_hubs_convention(encoder):
    model, path = encoder
    loaded = tf.saved_model.load(str(path))
    np.testing.assert_allclose(loaded(X), model(X), atol=1e-6)
    assert [v.name for v in loaded.variables] == [v.value.name for v in model.variables]
    assert [v.shape for v in loaded.trainable_variables] == [[4, 4], [4], [4], [4]]
    np.testing.assert_allclose(
        [loss() for loss in loaded.regularization_losses], model.losses, 1e-6
    )
    assert np.count_nonzero(loaded(X, training=True)) < loaded(X).numpy().size


def test_each_weight_is_saved_once_and_the_optimizer_never(encoder):
    model, path = encoder
    stored = checkpoint.open(path / "variables" / "variables")
    assert len([name for name in stored if "VARIABLE_VALUE" in name]) == len(model.variables)


def test_serving_signatures_are_named_and_not_training(scale):
    signatures = tf.saved_model.load(
        str(shutil.copytree(scale, scale.parents[1] / "copy"))
    ).signatures
    np.testing.assert_allclose(signatures["serving_default"](input_0=X)["output_0"], 3 * X)
    np.testing.assert_allclose(signatures["shift"](x=X, by=2.0)["moved"], X + 2)


@pytest.mark.parametrize("trainable", [False, True])
def test_inside_a_keras_model(encoder, trainable):
    original, path = encoder
    module = ops.import_module(path, trainable=trainable)
    inputs, first = keras.Input([3]), keras.layers.Dense(3)
    model = keras.Model(inputs, module(first(inputs)) + module(inputs))
    assert model.output_shape == (None, 4)
    np.testing.assert_allclose(model.losses, original.losses if trainable else [], 1e-6)  # Once.

    before, kernel = module.get_weights(), first.get_weights()[0]
    model.compile("sgd", "mse")
    model.train_on_batch(X, np.ones((8, 4)))
    changed = [not np.array_equal(*pair) for pair in zip(before, module.get_weights(), strict=True)]
    # Four trained weights, then the frozen layer's two, the batch statistics and dropout's seed.
    assert changed == [trainable] * 4 + [False] * 2 + [trainable] * 3
    assert not np.array_equal(kernel, first.get_weights()[0])
    assert np.allclose(module(X), original(X), atol=1e-6) != trainable


@pytest.mark.parametrize("trainable", [False, True])
def test_inside_a_tf_module(scale, trainable):
    outer = Outer(ops.import_module(scale, trainable=trainable))

    @tf.function(autograph=False)
    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(outer(tf.ones([1, 3]), training=True))
            loss += sum(term() for term in outer.inner.regularization_losses)
        assert len(tape.watched_variables()) == len(outer.trainable_variables)
        return tape.gradient(loss, outer.trainable_variables)

    assert list(map(float, gradients())) == ([18, 6 + 6] if trainable else [9])
    assert len(outer.variables) == 2


def test_under_a_distribution_strategy(scale, tmp_path):
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        outer = Outer(ops.import_module(scale, trainable=True))
    np.testing.assert_allclose(strategy.run(outer, (X, True)), 6 * X)
    ops.export_module(outer, tmp_path / "m", inputs=ROWS)
    again = ops.import_module(tmp_path / "m", trainable=True)
    assert (again.get_weights(), again.losses) == ([3, 1], [9])
    outer.inner.trainable = False
    assert len(outer.trainable_variables) == 1


def test_what_the_author_left_out_of_training_stays_out(encoder, tmp_path):
    ops.export_module(tf.saved_model.load(str(encoder[1])), tmp_path / "m", inputs=ROWS)
    module = ops.import_module(tmp_path / "m", trainable=True)
    assert len(module.trainable_weights) == len(encoder[0].trainable_weights)


def test_it_can_be_thawed_and_frozen_again(scale):
    outer = Outer(ops.import_module(scale))
    for trainable in (True, False):
        outer.inner.trainable = trainable
        assert len(outer.trainable_variables) - 1 == len(outer.inner.trainable_weights) == trainable
        np.testing.assert_allclose(outer(X, tf.constant(True)), X * (6 if trainable else 3))
        np.testing.assert_allclose(outer(X, tf.constant(False)), X * 3)


def test_a_signature_brings_only_its_own_state(scale):
    shift = ops.import_module(scale, signature="shift", trainable=True)
    np.testing.assert_allclose(shift({"x": X, "by": tf.constant(2.0)})["moved"], X + 2)
    assert [weight.name for weight in shift.trainable_weights] == ["offset"]
    assert [float(loss()) for loss in shift.regularization_losses] == [1]


def test_a_model_with_only_serving_signatures_imports_frozen(tmp_path):
    model = tf.train.Checkpoint(factor=tf.Variable(3.0))
    serve = tf.function(lambda x: {"y": x * model.factor}, input_signature=[ROWS], autograph=False)
    tf.saved_model.save(model, str(tmp_path), signatures=serve)
    module = ops.import_module(tmp_path)
    np.testing.assert_allclose(module(X)["y"], module({"x": X})["y"])
    assert module.get_weights() == [3]
    with pytest.raises(InputError, match="Import it frozen"):
        ops.import_module(tmp_path, trainable=True)


def test_a_fine_tuned_outer_model_saves_in_every_way(scale, tmp_path):
    outer = Outer(ops.import_module(scale, trainable=True))
    outer.inner.weights[0].assign(5.0)
    model = keras.Sequential([keras.Input([3]), outer.inner])

    ops.export_module(outer, tmp_path / "again", inputs=ROWS)
    again = ops.import_module(tmp_path / "again", trainable=True)
    np.testing.assert_allclose(again(X, training=True), 10 * X)
    assert again.losses == [25]

    fresh = Outer(ops.import_module(scale))
    tf.train.Checkpoint(fresh).read(tf.train.Checkpoint(outer).write(tmp_path / "ckpt"))
    np.testing.assert_allclose(fresh(X), 5 * X)

    model.save(tmp_path / "model.keras")
    custom = {"ImportedModule": ops.ImportedModule}
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "model.keras", custom)(X), 5 * X)

    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "served"))
    np.testing.assert_allclose(served.serve(X), 5 * X)


def test_a_remote_module_keeps_its_assets_as_long_as_it_lives(tmp_path, monkeypatch):
    (tmp_path / "words.txt").write_text("a\nb\n")
    remote = f"memory://{uuid.uuid4().hex}/words"
    ops.export_module(Words(str(tmp_path / "words.txt")), remote)
    (tmp_path / "words.txt").unlink()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    module = ops.import_module(remote)
    gc.collect()
    ids, text = module(tf.constant(["b", "z"]))
    assert (ids.numpy().tolist(), text.numpy()) == ([1, -1], b"a\nb\n")
    assert list(tmp_path.glob("tensorlift-*"))
    del module
    gc.collect()
    assert not list(tmp_path.glob("tensorlift-*"))


def test_sparse_and_ragged_inputs_and_keras_tables_in_a_closure(tmp_path):
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"])

    def features(inputs):
        return {"ids": lookup(inputs["Word list"]), "hashed": ops.limit_sparse_bits(inputs["x"], 1)}

    words, x = tf.ragged.constant([["b"], []]), tf.SparseTensor([[0, 3]], [7.0], [1, 4])
    specs = {
        "Word list": tf.RaggedTensorSpec([None, None], tf.string),
        "x": tf.SparseTensorSpec([None, 4]),
    }
    ops.export_module(features, tmp_path / "m", inputs=specs)
    result = ops.import_module(tmp_path / "m")({"Word list": words, "x": x})
    assert result["ids"].to_list() == [[2], []]
    assert tf.sparse.to_dense(result["hashed"]).numpy().tolist() == [[0, 7]]
    served = ops.import_module(tmp_path / "m", signature="serving_default")(
        {
            "Word_list_values": words.values,
            "Word_list_row_splits_0": words.row_splits,
            **{f"x_{part}": getattr(x, part) for part in ("indices", "values", "dense_shape")},
        }
    )
    assert served["ids_values"].numpy().tolist() == [2]
    assert served["hashed_indices"].numpy().tolist() == [[0, 1]]


def test_any_feature_name_can_be_served(tmp_path):
    keys = ["class", "user.age", "_id", "1st"]
    ops.export_module(lambda x: x, tmp_path / "m", inputs=dict.fromkeys(keys, tf.TensorSpec([])))
    served = ops.import_module(tmp_path / "m", signature="serving_default")
    result = served(
        {key: tf.constant(float(n)) for n, key in enumerate(["class_", "user.age", "id", "1st"])}
    )
    assert [float(result[key]) for key in keys] == [0, 1, 2, 3]


def test_an_input_signature_does_not_pin_the_training_flag(tmp_path):
    class Signed(tf.Module):
        @tf.function(input_signature=[ROWS])
        def __call__(self, x, is_training=False):
            return -x if is_training else x

    ops.export_module(Signed(), tmp_path / "m")
    np.testing.assert_array_equal(tf.saved_model.load(str(tmp_path / "m"))(X, training=True), -X)


def test_floats_are_cast_and_other_inputs_refused(scale):
    module = ops.import_module(scale)
    assert module(tf.ones([1, 3], tf.half)).numpy().tolist() == [[3, 3, 3]]
    for wrong in (tf.ones([1, 4]), tf.ones([1, 3], tf.int32), {"x": X}):
        with pytest.raises(InputError, match=r"takes TensorSpec\(shape=\(None, 3\)"):
            module(wrong)


def test_inputs_are_matched_by_name_and_never_by_order(scale):
    shift = ops.import_module(scale, signature="shift")
    with pytest.raises(InputError, match="but was given"):
        shift({"bz": tf.constant(2.0), "x": X})


def test_an_export_replaces_only_a_model_and_only_when_told(scale, tmp_path):
    path = shutil.copytree(scale, tmp_path / "m")
    with pytest.raises(FileExistsError):
        ops.export_module(Scale(4.0), path, inputs=ROWS)
    with pytest.raises(InputError, match="no SavedModel"):
        ops.export_module(Scale(4.0), tmp_path, inputs=ROWS, overwrite=True)
    ops.export_module(Scale(4.0), path, inputs=ROWS, overwrite=True)
    assert ops.import_module(path).get_weights() == [4]


def test_a_failed_export_leaves_the_old_module(scale, tmp_path):
    class Opaque:
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2]), 0)

    path = shutil.copytree(scale, tmp_path / "m")
    before = {name: (path / name).read_bytes() for name in storage.list_files(path)}
    spec = tf.TensorSpec([], tf.int32)
    with pytest.raises(InputError, match="does not hold"):
        ops.export_module(lambda x: Opaque.table.lookup(x), path, inputs=spec, overwrite=True)
    assert {name: (path / name).read_bytes() for name in storage.list_files(path)} == before
    assert storage.list_dir(tmp_path) == ["m"]


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (tf.Module(), {}, "cannot be called"),
        (abs, {}, "pass inputs"),
        (abs, {"inputs": X}, "ndarray among its inputs"),
        (lambda x, y: x, {"inputs": ROWS}, "all its inputs in the first argument"),
        (lambda x: None, {"inputs": ROWS}, "returns no tensor"),
        (lambda x: tf.numpy_function(np.sin, [x], tf.float32), {"inputs": ROWS}, "Python code"),
        (lambda x: {"a": [x], "a_0": x}, {"inputs": ROWS}, "served as 'a_0'"),
        (abs, {"inputs": ROWS, "signatures": {"variables": (abs, ROWS)}}, "cannot name"),
        (abs, {"inputs": ROWS, "signatures": {"other": abs}}, "must be a pair"),
    ],
)
def test_what_cannot_be_exported_is_explained(tmp_path, module, options, message):
    with pytest.raises(InputError, match=message):
        ops.export_module(module, tmp_path / "m", **options)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_imported_is_explained(scale, tmp_path):
    with pytest.raises(FileNotFoundError):
        ops.import_module(tmp_path / "missing")
    with pytest.raises(InputError, match=r"no saved_model\.pb"):
        ops.import_module(tmp_path)
    with pytest.raises(InputError, match=r"'nope'.*\['serving_default', 'shift'\]"):
        ops.import_module(scale, signature="nope")
    (tmp_path / "saved_model.pb").write_bytes(b"\xff damaged")
    with pytest.raises(InputError, match="export it again"):
        ops.import_module(tmp_path)
