"""What a path means, and the state file."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from checkpoint.making import files, write
from helpers import PUBLIC_DATA, dense_model, needs_public_data

from tensorlift import InputError, checkpoint


@pytest.fixture
def run(tmp_path):
    for step in (2, 999, 1000):
        write(tmp_path / "run" / f"ckpt-{step}", {"step": np.int64(step)})
    return tmp_path / "run"


def step_of(path):
    return checkpoint.open(path)["step"].item()


def test_a_prefix_or_any_one_file(run):
    (run / "ckpt-999.meta").touch()
    (run / "checkpoint").write_text('model_checkpoint_path: "ckpt-999"')
    for name in ("ckpt-999", "ckpt-999.index", "ckpt-999.meta", "ckpt-999.data-00000-of-00001"):
        assert step_of(run / name) == 999
    assert step_of(run / "checkpoint") == step_of(f"{run}/") == 999
    assert checkpoint.open(run).notes == (
        "The state file names ckpt-999, though the folder also has ckpt-1000.",
    )


def test_a_saved_model_or_a_folder_of_versions(tmp_path):
    dense_model(tmp_path / "10")
    shutil.copytree(tmp_path / "10", tmp_path / "9")
    for path in ("10", "10/saved_model.pb", "10/variables", ""):
        assert checkpoint.open(tmp_path / path).prefix == f"{tmp_path}/10/variables/variables"


@pytest.mark.parametrize(
    ("state", "step", "note"),
    [
        (None, 1000, "no state file"),
        (b"", 1000, "empty"),
        (b"\x84\xaa_optimizer\x82", 1000, "no state file of TensorFlow's"),
        (b'model_checkpoint_path: "ckpt-5000"', 1000, "ckpt-5000, which is not here"),
        (b'model_checkpoint_path: "/gone/ckpt-999"', 999, "from this folder"),
        (b'model_checkpoint_path: "gs://gone/ckpt-999"', 999, "from this folder"),
        (b'model_checkpoint_path: "../other/ckpt-999"', 999, "from this folder"),
        (b'model_checkpoint_path: "D:\\\\My runs\\\\ckpt-999"\r\n', 999, "from this folder"),
        (b'\xef\xbb\xbfmodel_checkpoint_path: "ckpt-999"\r\n', 999, "also has"),
        ('model_checkpoint_path: "ckpt-999"\r\n'.encode("utf-16"), 999, "also has"),
    ],
)
def test_any_state_file_resolves_within_the_folder_and_is_repaired(run, state, step, note):
    write(run.parent / "other" / "ckpt-999", {"step": np.int64(-1)})
    if state is not None:
        (run / "checkpoint").write_bytes(state)
    assert step_of(run) == step
    assert note in checkpoint.open(run).notes[0]
    assert checkpoint.repair(run).changed
    assert tf.train.latest_checkpoint(str(run)) == f"{run}/ckpt-{step}"
    assert not checkpoint.repair(run).changed
    assert not state or b"\x84" not in state or state in files(run).values()


def test_a_copied_folder_is_not_the_original(tmp_path):
    step = tf.Variable(1)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(step=step), str(tmp_path / "a"), 2)
    prefixes = [manager.save() for _ in range(3)]
    text = (tmp_path / "a/checkpoint").read_text().replace('"ckpt', f'"{tmp_path}/a/ckpt')
    (tmp_path / "a/checkpoint").write_text(text)
    before = tf.train.get_checkpoint_state(str(tmp_path / "a"))
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert checkpoint.open(tmp_path / "a").notes == ()
    assert tf.train.latest_checkpoint(str(copy)) == prefixes[-1]
    assert checkpoint.open(copy).prefix == f"{copy}/ckpt-3"
    write(copy / "ckpt-1", {"kept": 1})
    assert checkpoint.repair(copy).checkpoints == ("ckpt-2", "ckpt-3")
    after = tf.train.get_checkpoint_state(str(copy))
    assert after.model_checkpoint_path == f"{copy}/ckpt-3"
    assert after.all_model_checkpoint_timestamps == before.all_model_checkpoint_timestamps
    assert after.last_preserved_timestamp == before.last_preserved_timestamp


def test_repair_can_choose_the_latest_and_keeps_a_folder_below(run):
    checkpoint.repair(run / "ckpt-2")
    assert step_of(run) == 2
    (run.parent / "checkpoint").write_text(f'model_checkpoint_path: "{run}/ckpt-999"')
    assert checkpoint.repair(run.parent).latest == "run/ckpt-999"
    assert step_of(run.parent) == 999


def test_paths_that_mean_nothing_say_what_is_there(run, tmp_path):
    for name in ("best", "last"):
        write(tmp_path / "two" / name, {"x": 1})
    (tmp_path / "words.index").write_text("another program's")
    (tmp_path / "m.h5.txt").write_text("version https://git-lfs.github.com/spec/v1")
    (run / "ckpt-2.index").unlink()
    for path, error, message in [
        ("two", InputError, "Name one: best, last"),
        ("", InputError, "Try a folder in it: run, two"),
        ("run/ckpt", FileNotFoundError, "has ckpt-999, ckpt-1000"),
        ("run/ckpt-2", FileNotFoundError, "index is missing"),
        ("words.index", InputError, "no checkpoint index"),
        ("m.h5.txt", InputError, "git lfs pull"),
    ]:
        with pytest.raises(error, match=message):
            checkpoint.open(tmp_path / path)


@needs_public_data
def test_real_folders():
    for folder, name in {
        "tf1_three_steps": "model.ckpt-1000",
        "tf1_windows_path": "model.tflearn",
        "tf1_float64_two_prefixes": "linear-regression",
        "tf1_no_state_file": "regression.ckpt",
        "tf2_sonnet_snappy": "checkpoint-1",
        "v1_stale_absolute_path": "export",
    }.items():
        path = PUBLIC_DATA / "checkpoints" / folder
        assert checkpoint.open(path).prefix == str(path / name)
    with pytest.raises(InputError, match="no state file of TensorFlow's"):
        checkpoint.open(PUBLIC_DATA / "checkpoints" / "not_tf_msgpack_checkpoint")
