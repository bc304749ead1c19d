import pytest
from command import Command


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """The command, with an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GPUKMEANS_DEBUG", raising=False)
    return Command(capsys)
