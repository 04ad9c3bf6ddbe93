"""`setup` in several real processes."""

import json
import os
import signal
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from runtime.fresh import fresh

import tensorlift
from tensorlift import PeerError
from tensorlift.runtime import _keras, _trial


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)


@fresh("master", "worker", "evaluator")
def test_a_master_and_a_worker_train_while_an_evaluator_works_alone():
    # Nothing listens there, so gRPC must go around it.
    os.environ |= {"http_proxy": "http://127.0.0.1:1", "no_proxy": ""}
    runtime = tensorlift.setup(timeout=120)
    expected = {"chief": (0, 2, True), "worker": (1, 2, False), "evaluator": (0, 1, False)}
    assert (runtime.rank, runtime.workers, runtime.is_chief) == expected[runtime.job.role]
    assert _trial.run(runtime)[:2] == (True, runtime.workers)
    assert tensorlift.setup(seed=1).strategy.num_replicas_in_sync == runtime.workers
    runtime.barrier()


@fresh("worker", "worker")
def test_open_mpi_and_sigterm():
    config = json.loads(os.environ.pop("TF_CONFIG"))
    rank, port = str(config["task"]["index"]), config["cluster"]["worker"][0].split(":")[1]
    given = {"SIZE": "2", "LOCAL_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank}
    os.environ |= {f"OMPI_COMM_WORLD_{key}": value for key, value in given.items()}
    os.environ["MASTER_PORT"] = port
    heard = []
    signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    runtime = tensorlift.setup(timeout=120)
    assert (runtime.job.scheduler, runtime.rank) == ("Open MPI", int(rank))
    assert _trial.run(runtime)[:2] == (True, 2)
    signal.raise_signal(signal.SIGTERM)
    assert heard == [signal.SIGTERM]


@fresh("chief", "worker", "ps")
def test_parameter_servers_serve_until_the_chief_ends():
    runtime = tensorlift.setup(timeout=120)
    assert (runtime.job.role, runtime.is_chief) == ("chief", True)  # The others never get here.
    with runtime.scope():
        assert "/job:ps/" in tf.Variable(0.0).device
    assert _trial.run(runtime)[0]


@fresh("worker", "worker")
def test_a_peer_that_never_starts_is_named():
    if json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 0:
        with pytest.raises(PeerError, match="within 1 s from worker 1 at 127"):
            tensorlift.setup(timeout=1)


@pytest.mark.parametrize("at", ["barrier", "variable", "all-reduce"])
@fresh("worker", "worker")
def test_a_peer_that_sticks_gives_an_error(at, tmp_path):
    (tmp_path / str(os.getpid())).touch()
    while len(list(tmp_path.iterdir())) < 2:  # So that the short timeout is not spent on starting.
        time.sleep(0.05)
    runtime = tensorlift.setup(timeout=4)
    if runtime.rank == 1:
        wait_for(tmp_path / "done")
        return
    try:
        if at == "barrier":
            with pytest.raises(PeerError, match=r"within 0\.5 s.*task:1"):
                runtime.barrier(timeout=0.5)
        elif at == "variable":
            with pytest.raises(tf.errors.DeadlineExceededError), runtime.scope():
                tf.Variable(1.0)
        else:
            with pytest.raises(tf.errors.DeadlineExceededError):
                runtime.strategy.reduce("SUM", runtime.strategy.run(lambda: tf.ones([])), None)
    finally:
        (tmp_path / "done").touch()


@fresh("worker", "worker")
def test_keras_still_has_the_faults_that_are_mended():
    """When this fails, Keras has fixed one. Its mend can go once older versions are dropped."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    assert _keras.faults(strategy) == {"logs", "build"}
    _keras.mend(strategy, 0, lambda: None)
    assert _keras.faults(strategy) == set()


@fresh("worker", "worker")
def test_keras_is_left_alone_where_it_has_no_fault():
    module, trainer = _keras._trainer()
    sound = module.reduce_per_replica = lambda values, strategy, reduction: values
    builder = trainer._maybe_symbolic_build
    tensorlift.setup(timeout=120).barrier()
    assert module.reduce_per_replica is sound
    assert trainer._maybe_symbolic_build is not builder


@fresh("worker", "worker")
def test_keras_takes_arrays_and_uneven_batches_and_the_chief_may_save_alone(tmp_path):
    runtime = tensorlift.setup(seed=0, timeout=60)
    x = np.random.rand(21, 3).astype("float32")
    y = x.sum(1)

    def build():
        layers = [keras.Input([3]), keras.layers.Dense(4), keras.layers.BatchNormalization()]
        model = keras.Sequential([*layers, keras.layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"])
        return model

    with runtime.scope():
        model = build()
    history = model.fit(x, y, batch_size=8, epochs=2, validation_split=0.2, verbose=0).history
    assert np.isfinite(history["loss"] + history["val_mae"]).all()
    scores = model.evaluate(x, y, batch_size=10, verbose=0)  # One worker's last batch is empty.
    answers = model.predict(x, batch_size=10, verbose=0)
    if runtime.is_chief:
        model.save(tmp_path / "model.keras")
        model.export(tmp_path / "exported", verbose=False)
    runtime.barrier()
    assert sorted(os.listdir(tmp_path)) == ["exported", "model.keras"]
    alone = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(scores, alone.evaluate(x, y, verbose=0), rtol=1e-5)
    np.testing.assert_allclose(answers, alone(x), atol=1e-5)
    runtime.barrier()


def test_a_save_that_fails_leaves_the_earlier_file(tmp_path):
    def save(_, path, overwrite):
        with open(path, "w") as file:
            file.write("half")
        raise OSError("full")

    (tmp_path / "model.keras").write_text("whole")
    with pytest.raises(OSError, match="full"):
        _keras._saving_whole(save, 1)(None, tmp_path / "model.keras")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]
