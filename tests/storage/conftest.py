"""Every kind of file system, on this machine: two servers on loopback, and a stand-in for HDFS."""

import logging
import os
import shutil
import socket
import uuid
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest

BUCKET = "bucket"


@pytest.fixture(scope="package")
def _offline():
    """Left alone, the clients ask a cloud metadata address for credentials."""
    settings = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "NO_GCE_CHECK": "true",
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.delenv("AWS_PROFILE", raising=False)
        yield patch


@pytest.fixture(scope="package")
def s3(_offline):
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    _offline.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    fsspec.filesystem("s3").mkdir(BUCKET)
    yield f"s3://{BUCKET}"
    server.stop()


@pytest.fixture(scope="package")
def gs(_offline):
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    _offline.setenv("STORAGE_EMULATOR_HOST", endpoint)
    _offline.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": endpoint})
    with pytest.MonkeyPatch.context() as patch:  # Room for connections that come together.
        patch.setattr("http.server.HTTPServer.request_queue_size", 128)
        server = create_server("127.0.0.1", port, in_memory=True, default_bucket=BUCKET)
        server.start()
    yield f"gs://{BUCKET}"
    server.stop()


class FolderAsHdfs:
    """The calls of hdfs-native's client, answered from a folder. Its fsspec layer is real."""

    def __init__(self, folder):
        self.folder, self.urls = folder, []

    def __call__(self, url, options):
        self.urls.append(url)
        return self

    def _at(self, path):
        return self.folder / path.lstrip("/")

    def get_file_info(self, path):
        unused = dict.fromkeys(["permission", "owner", "group", "modification_time", "access_time"])
        place = self._at(path)
        return SimpleNamespace(
            path=path, length=place.stat().st_size, isdir=place.is_dir(), **unused
        )

    def list_status(self, path, recursive):
        if not self.get_file_info(path).isdir:
            return [self.get_file_info(path)]
        return [self.get_file_info(str(Path(path, name))) for name in os.listdir(self._at(path))]

    def read(self, path):
        return self._at(path).open("rb")

    def create(self, path, write_options):
        return self._at(path).open("wb" if write_options.overwrite else "xb")

    def mkdirs(self, path, permission, create_parents):
        self._at(path).mkdir(parents=create_parents, exist_ok=True)

    def rename(self, source, destination, overwrite):
        if self._at(destination).exists() and not overwrite:
            raise FileExistsError(destination)
        self._at(source).replace(self._at(destination))

    def delete(self, path, recursive):
        place = self._at(path)
        assert self.folder in place.resolve().parents
        (place.unlink if place.is_file() else lambda: shutil.rmtree(place))()


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    from hdfs_native import fsspec as adapter

    client = FolderAsHdfs(tmp_path_factory.mktemp("hdfs").resolve())
    monkeypatch.setattr(adapter, "Client", client)
    adapter.HdfsFileSystem.clear_instance_cache()
    yield client
    adapter.HdfsFileSystem.clear_instance_cache()


@pytest.fixture
def hdfs(cluster):
    return "hdfs:///data"


@pytest.fixture(params=["local", "s3", "gs", "hdfs"])
def root(request, tmp_path):
    """A folder that does not exist yet, with a name that a pattern would misread."""
    base = tmp_path if request.param == "local" else request.getfixturevalue(request.param)
    return f"{base}/{uuid.uuid4().hex[:8]}/a b [1]"


@pytest.fixture
def fill(root):
    """Write files into `root`, each holding its own name."""
    from tensorlift import storage

    def write(*names):
        for name in names:
            storage.write_text(f"{root}/{name}", name)

    return write
