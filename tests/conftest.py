import os
import signal
from types import SimpleNamespace

import pytest

import lastsignal


def pytest_configure():
    """A background job ignores these signals, and the tests' children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("SIGHUP", "SIGQUIT", "SIGTERM"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Each test has an empty folder, its own home, and none of the developer's settings."""
    kept = ("PATH", "LANG", "SYSTEMROOT", "LD_LIBRARY_PATH", "LASTSIGNAL_", "PYTEST_")
    kept += ("COMSPEC", "WINE")
    for name in [name for name in os.environ if not name.startswith(kept)]:
        monkeypatch.delenv(name)
    for name in ("HOME", "TMPDIR", "PWD"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    if os.name == "nt":
        monkeypatch.setenv("USERPROFILE", str(tmp_path / "HOME"))
    monkeypatch.chdir(tmp_path / "PWD")


@pytest.fixture
def cli(capsys):
    """Run the command line in this process. It asks no model unless given a server's URL."""

    def run(*arguments):
        words = [str(argument) for argument in arguments]
        if words and "--ollama-url" not in words:
            words.insert(0, "--no-ai")
        code = lastsignal.main(words)
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
