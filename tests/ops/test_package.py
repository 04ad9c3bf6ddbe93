import doctest
import re
import subprocess
import sys
from pathlib import Path

import keras
import pytest
import tensorflow as tf

from tensorlift import ops

WITHOUT_TENSORFLOW = """
import importlib.util, inspect, sys
from tensorlift import InputError, ops

plain = {"feature_id": "a", "scope_name": "A", "hparams": {"path": "gs://a/"}, "HParams": {}}
for name, argument in plain.items():
    getattr(ops, name)(argument)
assert not {"tensorflow", "keras", "numpy", "fsspec"} & set(sys.modules)

importlib.util.find_spec = lambda name: None
for name in set(ops.__all__) - set(plain):
    fn = getattr(ops, name)
    required = [p for p in inspect.signature(fn).parameters.values() if p.default is p.empty]
    try:
        fn(*[None] * len(required))
    except InputError as error:
        print(error)
"""


def test_only_the_tensor_helpers_need_tensorflow():
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TENSORFLOW], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    message = "This needs TensorFlow. Install it: pip install 'tensorlift[cpu]'"
    assert done.stdout.splitlines() == [message] * (len(ops.__all__) - 4)


@pytest.mark.parametrize("name", [name for name in ops.__all__ if name.islower()])
def test_the_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {**vars(ops), "tf": tf, "keras": keras}
    example = doctest.DocTestParser().get_doctest(getattr(ops, name).__doc__, scope, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), scope)
    assert int(scope["model"].optimizer.iterations) == 1
    assert [name for name in ops.__all__ if name not in manual] == []
