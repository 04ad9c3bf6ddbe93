"""The commands, on object stores."""

import json
from pathlib import Path

import pytest
from helpers import dense_model
from typer.testing import CliRunner

import tensorlift
from tensorlift import storage
from tensorlift._cli import app


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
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
