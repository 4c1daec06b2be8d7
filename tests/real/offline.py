"""Run a command beside the scripted model, in new namespaces whose only network is loopback.

The model has to be served from inside, so `run_offline` starts this file there as a script.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from coding_model import playing
from servers import serving

HERE = Path(__file__).resolve().parent
URL = "<the model's URL>"
# When the first process of a PID namespace ends, so does everything that it started.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def run_offline(command, environment, moves):
    """Return the command's `code`, `out` and `err`, and each request that the model `heard`.

    `URL` in a word of the command or in the environment stands for the model's address.
    """
    done = subprocess.run(
        [*UNSHARE, sys.executable, "-B", __file__],
        input=json.dumps({"command": command, "environment": environment, "moves": moves}),
        env={"PATH": environment["PATH"], "PYTHONPATH": str(HERE.parent)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(**json.loads(done.stdout))


def raise_loopback():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], f"This network has more than loopback: {interfaces}"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def inside(command, environment, moves):
    raise_loopback()
    heard = []
    with serving(playing(moves, heard)) as url:
        done = subprocess.run(
            [word.replace(URL, url) for word in command],
            env={name: value.replace(URL, url) for name, value in environment.items()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
        )
    return {"code": done.returncode, "out": done.stdout, "err": done.stderr, "heard": heard}


if __name__ == "__main__":
    json.dump(inside(**json.load(sys.stdin)), sys.stdout)
