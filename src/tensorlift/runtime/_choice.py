"""Choose the hardware from the environment and the local devices, never from the network."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorlift._errors import InputError
from tensorlift.runtime import _machine
from tensorlift.runtime._job import EVALUATOR, PARAMETER_SERVER, Job, trainers
from tensorlift.runtime._options import AUTO, CLUSTER, CPU, GPU, TPU, Options
from tensorlift.runtime._tensorflow import tf
from tensorlift.tpu import _address

PASSED_OVER = "was passed over, since this TensorFlow cannot drive one"


@dataclass(frozen=True)
class Choice:
    """Which hardware, and why.

    Attributes:
        gpus: The physical GPUs that this process is to see.
    """

    hardware: str
    reason: str
    gpus: tuple[Any, ...] = ()


def choose(options: Options, job: Job) -> Choice:
    asked, passed_over = options.hardware, ""
    if asked == CPU:
        return Choice(CPU, "it was asked for")
    if asked == TPU or options.tpu:
        return Choice(TPU, "it was asked for")
    if asked == AUTO and (tpu := _address.find()):
        if tpu.target != _address.LOCAL or can_drive_a_tpu():
            return Choice(TPU, f"{tpu.source} points to {tpu.target!r}")
        passed_over = f"; {tpu.source} {PASSED_OVER}"

    clustered = asked == CLUSTER or (asked == AUTO and _has_several_tasks(job))
    if clustered and not job.scheduler:
        raise InputError(
            "A cluster was asked for, but there is no TF_CONFIG, and no sign of srun, mpirun or "
            "SageMaker. Start the script with one of those or tensorlift launch, "
            "or use hardware='auto'."
        )
    gpus = _gpus(options, job if clustered else Job())
    if clustered and job.role != EVALUATOR:
        size = sum(map(len, job.cluster.values()))
        return Choice(CLUSTER, f"{job.scheduler} lists {_count(size, 'task')}{passed_over}", gpus)
    alone = "an evaluator works alone, and " if clustered else ""
    if gpus:
        return Choice(GPU, f"{alone}TensorFlow sees {_count(len(gpus), 'GPU')}{passed_over}", gpus)
    if asked == GPU:
        raise InputError(f"A GPU was asked for, but {_why_none()}")
    if isinstance(options.virtual_devices, int):
        return Choice(CPU, f"{alone}virtual_devices splits it")
    return Choice(CPU, f"{alone or 'there is no cluster, and '}no GPU is in sight{passed_over}")


def as_it_is(hardware: str, reason: str) -> Choice:
    """A choice that has been applied."""
    gpus = () if hardware in (CPU, TPU) else tuple(tf.config.get_visible_devices("GPU"))
    return Choice(hardware, reason, gpus)


def can_drive_a_tpu() -> bool:
    chip = _address.local_chip()
    if chip and not chip.runs_tensorflow:
        return False
    return bool(_machine.version_of("tensorflow-tpu") or tf.config.list_physical_devices("TPU"))


def _has_several_tasks(job: Job) -> bool:
    return len(trainers(job)) > 1 or PARAMETER_SERVER in job.cluster or job.role == EVALUATOR


def _gpus(options: Options, job: Job) -> tuple[Any, ...]:
    present = tf.config.list_physical_devices("GPU")
    if isinstance(options.virtual_devices, int):
        return ()
    if options.visible_devices is None:
        # Workers that see the same GPUs each take their share. With too few, they all use them.
        gpus = tf.config.get_visible_devices("GPU")
        share = len(gpus) // job.local_workers
        return tuple(gpus[job.local_rank * share :][:share] if share else gpus)
    if absent := [index for index in options.visible_devices if index >= len(present)]:
        found = f"TensorFlow numbers its GPUs 0 to {len(present) - 1}." if present else _why_none()
        raise InputError(f"visible_devices names GPU {absent[0]}, but {found}")
    return tuple(present[index] for index in options.visible_devices)


def _why_none() -> str:
    if present := tf.config.list_physical_devices("GPU"):
        return f"TensorFlow's {_count(len(present), 'GPU')} are all hidden. Check visible_devices."
    return f"TensorFlow finds only the CPU. {_machine.why_no_gpu(tf.test.is_built_with_cuda())}"


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"
