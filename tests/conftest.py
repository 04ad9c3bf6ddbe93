import os

import pytest

from tensorlift._environment import import_tensorflow

os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
import_tensorflow()  # Before any test module does, so that nothing calls out.


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORLIFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _brief_races(monkeypatch):
    """Tests check what the tuner does with times, never the times themselves."""
    from tensorlift._convert import timing

    monkeypatch.setattr(timing, "_MAX_ROUNDS", 1)
    monkeypatch.setattr(timing, "_BURST", 1e-9)
