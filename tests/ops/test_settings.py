import argparse
import copy
import json
import os
import pickle
from pathlib import Path

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlift import InputError, ops


@pytest.mark.parametrize(
    ("name", "scope"),
    [
        ("FullSparse", "full_sparse"),
        ("MDL", "mdl"),
        ("LSTMCell", "lstm_cell"),
        ("Conv2D", "conv2d"),
        ("L2Norm", "l2_norm"),
        ("MobileNetV2", "mobile_net_v2"),
        ("already_snake_1", "already_snake_1"),
        ("_HiddenLayer", "private_hidden_layer"),
        ("_", "private"),
        ("<lambda>", "lambda"),
        ("Café Block/Two", "cafe_block_two"),
    ],
)
def test_scope_names(name, scope):
    assert ops.scope_name(name) == scope


@settings(max_examples=50, deadline=None, database=None)
@given(st.text("aZ09_-./ é#ß漢"), st.text("aZ09_-./ é#ß漢"))
def test_any_scope_name_is_valid_and_stays_as_it_is(before, after):
    scope = ops.scope_name(f"{before}X.X{after}")
    with tf.Graph().as_default(), tf.name_scope(scope):
        assert tf.no_op("x").name == f"{scope}/x"
    assert ops.scope_name(scope) == scope


@pytest.mark.parametrize("name", ["", "--", int])
def test_a_scope_needs_a_name(name):
    with pytest.raises(InputError, match="name"):
        ops.scope_name(name)


def test_a_namespace_and_a_dict_give_equal_hparams():
    values = {"rate": 0.1, "net": {"sizes": [4, 2]}, "items": 3}
    params = ops.hparams(argparse.Namespace(**values))
    assert params == ops.hparams(values)
    assert hash(params) == hash(ops.hparams(dict(reversed(values.items()))))
    assert (params.rate, params.net.sizes, params["items"]) == (0.1, (4, 2), 3)
    assert json.loads(json.dumps(params.to_dict())) == values
    with pytest.raises(AttributeError, match=r"'rat'.*'rate'"):
        _ = params.rat


def test_hparams_cannot_change():
    values = {"net": {"sizes": [4]}}
    params = ops.hparams(values)
    values["net"]["sizes"].append(2)
    with pytest.raises(AttributeError, match="frozen"):
        params.net.sizes = []
    with pytest.raises(AttributeError, match="frozen"):
        del params.net
    with pytest.raises(TypeError):
        params["net"] = None
    assert params == {"net": {"sizes": (4,)}}


def test_hparams_travel_to_workers_and_into_graphs():
    params = ops.hparams({"scale": 2.0, "net": {"class_weights": {0: 1.0}}})
    assert pickle.loads(pickle.dumps(params)) == copy.deepcopy(params) == params
    assert float(tf.function(lambda p: p.scale * tf.ones([]), autograph=False)(params)) == 2


@pytest.mark.parametrize(
    ("given", "normal"),
    [
        ("GS://Bucket/run/", "gs://Bucket/run"),
        ("gcs://bucket/", "gs://bucket"),
        (Path("s3://bucket/run"), "s3://bucket/run"),
        ("s3://bucket/a//../b", "s3://bucket/a//../b"),
        ("hdfs:///user/x/", "hdfs:///user/x"),
        ("hdfs:///", "hdfs:///"),
        ("hdfs://node:8020/x", "hdfs://node:8020/x"),
        (Path("hdfs:///user/x"), "hdfs:///user/x"),
        (Path("hdfs://node:8020/x"), "hdfs://node:8020/x"),
        ("file:///data/x", "/data/x"),
        (Path("runs/a b"), "runs/a b"),
        ("~/runs", os.path.expanduser("~/runs")),
        ("https://example.invalid/", "https://example.invalid/"),
        ("encoder/", "encoder/"),
    ],
)
def test_paths_get_one_spelling_and_other_text_stays(given, normal):
    params = ops.hparams({"path": given, "nested": {"paths": [given]}})
    assert params.path == params.nested.paths[0] == ops.hparams(params).path == normal


def test_hparams_need_named_values():
    with pytest.raises(InputError, match="Namespace or a mapping"):
        ops.hparams([1])
