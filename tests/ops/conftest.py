import pytest
import tensorflow as tf


def _of_unknown_shape(value):
    if isinstance(value, tf.SparseTensor):
        return tf.SparseTensorSpec(None, value.dtype)
    if isinstance(value, tf.RaggedTensor):
        return tf.RaggedTensorSpec([None] * value.shape.rank, value.dtype, value.ragged_rank)
    return tf.TensorSpec(None, value.dtype)


@pytest.fixture(params=["eager", "traced", "traced without shapes"])
def run(request):
    """Call a function of tensors in each way that a user might."""

    def call(fn, *args):
        if request.param == "eager":
            return fn(*args)
        specs = (
            None if request.param == "traced" else tf.nest.map_structure(_of_unknown_shape, args)
        )
        return tf.function(fn, input_signature=specs, autograph=False)(*args)

    return call
