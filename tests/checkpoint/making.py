"""Make checkpoints with TensorFlow or with us, and read them back with TensorFlow as the judge."""

import numpy as np
import tensorflow as tf
from helpers import floats, v1

from tensorlift import checkpoint

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def write(prefix, tensors):
    with checkpoint.create(prefix) as writer:
        for name, value in tensors.items():
            writer.add(name, value)
    return str(prefix)


def numbered(prefix, *names):
    """Each tensor holds its place among `names`, so a renamed one can be recognised."""
    return write(prefix, {name: np.float32(number) for number, name in enumerate(names)})


def judged(prefix):
    """What TensorFlow's own reader finds, as lists."""
    reader = tf.train.load_checkpoint(str(prefix))
    names = sorted(reader.get_variable_to_shape_map())
    return {name: np.asarray(reader.get_tensor(name)).tolist() for name in names}


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def train_v1(scope="old", *, save=None, restore=None):
    """A TF1 model with a partitioned variable and Adam. Returns its values by their last parts."""
    with tf.Graph().as_default(), v1.Session() as session:
        with v1.variable_scope(scope):
            parts = v1.fixed_size_partitioner(3)
            table = v1.get_variable("table", (7, 2), partitioner=parts)
            bias = v1.get_variable("bias", (2,))
        loss = tf.reduce_sum((tf.convert_to_tensor(table) + bias) ** 2)
        step = v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())
        if restore:
            v1.train.Saver().restore(session, str(restore))
        else:
            session.run(v1.global_variables_initializer())
            session.run(step)
            v1.train.Saver().save(session, str(save))
        found = {v.op.name.removeprefix(scope): v for v in v1.global_variables()}
        return {name: value.tolist() for name, value in session.run(found).items()}


def module(**children):
    made = tf.Module()
    for name, child in children.items():
        setattr(made, name, child)
    return made


def layer(seed=None):
    """Zeros with no seed."""
    values = [np.zeros(2, np.float32) if seed is None else floats(2, seed=seed + i) for i in (0, 1)]
    return module(w=tf.Variable(values[0]), b=tf.Variable(values[1]))


def with_adam(*layers, train=True):
    """A TF1 optimizer, which is the kind that has slots."""
    optimizer = v1.train.AdamOptimizer()
    weights = [weight for one in layers for weight in one.trainable_variables]
    optimizer.apply_gradients([(w * 1.0 if train else w * 0.0, w) for w in weights])
    return optimizer


def state(optimizer, *layers):
    weights = [weight for one in layers for weight in one.trainable_variables]
    slots = [optimizer.get_slot(w, name) for w in weights for name in "mv"] if optimizer else []
    return [variable.numpy().tolist() for variable in weights + slots]


def keras_model(seed, *, outputs=1, compiled=False):
    import keras

    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [
            keras.Input((3,)),
            keras.layers.Dense(3, name="first", bias_initializer="random_normal"),
            keras.layers.BatchNormalization(name="norm", moving_mean_initializer="random_normal"),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(3, name="second"),
            keras.layers.Dense(outputs, name="head"),
        ],
        name="net",
    )
    if compiled:
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_variables)
    return model


def weights(model):
    return [weight.numpy().tolist() for weight in model.weights]
