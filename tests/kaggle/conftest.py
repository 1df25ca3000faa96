import functools
import lzma
import os

import pytest

from tests.kaggle.server import TOKEN, Server

_compress = functools.cache(lambda data, compress=lzma.compress: compress(data, preset=1))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A stand-in for Kaggle. kagglesdk can reach nothing else, and finds only a made-up token."""
    environment = pytest.importorskip("kagglesdk.kaggle_env")
    for name in [name for name in os.environ if name.startswith(("KAGGLE", "XDG_CONFIG"))]:
        monkeypatch.delenv(name)
    variables = {"KAGGLE_API_ENVIRONMENT": "TEST", "KAGGLE_API_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}
    for name, value in {**variables, "HOME": str(tmp_path / "home")}.items():
        monkeypatch.setenv(name, value)
    server = Server(tmp_path / "kaggle")
    monkeypatch.setattr(environment, "_env_to_endpoint", {environment.KaggleEnv.TEST: server.url})
    monkeypatch.setattr("kit.kaggle.job.POLL_SECONDS", 0.001)
    monkeypatch.setattr("kit.kaggle.job.BUSY_SECONDS", 0.001)
    monkeypatch.setattr("kit.kaggle.api.BACK_OFF_SECONDS", (0.001,) * 4)
    monkeypatch.setattr(lzma, "compress", _compress)
    (tmp_path / "laptop").mkdir()
    monkeypatch.chdir(tmp_path / "laptop")
    yield server
    server.close()
