"""The commands, on object stores."""

import json
import uuid
from pathlib import Path

import pytest
import tensorflow as tf
from helpers import dense_model
from typer.testing import CliRunner

import tensorlift
from tensorlift import storage
from tensorlift._cli import build
from tensorlift.storage._remote import Remote


def run(*arguments):
    result = CliRunner().invoke(build(), [*map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("store", ["s3", "gs"])
def test_plan_convert_and_verify(request, store, tmp_path):
    folder = f"{request.getfixturevalue(store)}/models [a]"
    storage.copy(dense_model(tmp_path / "model"), f"{folder}/1")
    assert tensorlift.plan(Path(folder)).fits
    assert run("convert", folder, f"{folder}/2", "--no-tune")["destination"] == f"{folder}/2"
    assert "saved_model.pb" in storage.list_files(f"{folder}/2")
    run("verify", f"{folder}/1", f"{folder}/2")


@pytest.fixture(params=["s3", "gs", "hdfs"])
def remote_run(request, tmp_path):
    weights = tf.train.Checkpoint(w=tf.Variable([1.0, 2.0]), words=tf.Variable(["a", "b"]))
    weights.save(f"{tmp_path}/run/ckpt")
    folder = f"{request.getfixturevalue(request.param)}/{uuid.uuid4().hex[:8]} [1]"
    run("checkpoint", "backup", tmp_path / "run", f"{folder}/run")
    return folder


def test_checkpoints_are_operated_on_where_they_lie(remote_run, tmp_path):
    run("checkpoint", "rename", f"{remote_run}/run", "--scope", "w=k", "--in-place")
    run("checkpoint", "strip", f"{remote_run}/run", f"{remote_run}/best")
    run("checkpoint", "promote", f"{remote_run}/run", f"{remote_run}/best", "--remove-source")
    assert not storage.glob(f"{remote_run}/run/ckpt*")
    run("checkpoint", "verify", f"{remote_run}/best")
    run("checkpoint", "export", f"{remote_run}/best", f"{remote_run}/best.npz")
    restored = tf.train.Checkpoint(k=tf.Variable([0.0, 0.0]), words=tf.Variable(["", ""]))
    fetched = storage.fetch(f"{remote_run}/best", tmp_path)
    restored.restore(tf.train.latest_checkpoint(str(fetched))).assert_consumed()
    assert restored.k.numpy().tolist() == [1, 2]


def test_a_remote_list_reads_only_the_index(s3, tmp_path):
    tf.train.Checkpoint(w=tf.Variable(1.0)).save(f"{tmp_path}/run/ckpt")
    storage.copy(tmp_path / "run", f"{s3}/listed")
    asked, system = [], Remote(s3).system
    with pytest.MonkeyPatch.context() as patch:
        call = system._call_s3

        def spy(method, *arguments, **options):
            asked.append((method, options.get("Key")))
            return call(method, *arguments, **options)

        patch.setattr(system, "_call_s3", spy)
        assert len(run("checkpoint", "list", f"{s3}/listed")["tensors"]) == 3
    read = {key for method, key in asked if method == "get_object"}
    assert read == {"listed/checkpoint", "listed/ckpt-1.index"}


def test_two_names_for_one_remote_folder_lose_nothing(cluster, tmp_path):
    tf.train.Checkpoint(w=tf.Variable(1.0)).save(f"{tmp_path}/run/ckpt")
    storage.copy(tmp_path / "run", "hdfs:///data/run")
    run("checkpoint", "promote", "hdfs:///data/run", "hdfs://name/data/run", "--remove-source")
    run("checkpoint", "diff", "hdfs:///data/run", tmp_path / "run")
