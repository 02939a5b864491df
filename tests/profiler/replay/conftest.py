import pytest

from tests.profiler.replay.common import Replay


@pytest.fixture
def replay(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Replay(capsys)
