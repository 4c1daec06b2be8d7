"""The Dask example, on a local cluster."""

import os
import subprocess
import sys
from pathlib import Path

from support import ROOT, TRACES


def test_shards_merge_into_the_same_summary(cli):
    command = [sys.executable, ROOT / "examples" / "on_dask.py", *sorted(TRACES.rglob("*.json*"))]
    lines = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)})
    Path("verdicts.jsonl").write_bytes(lines)
    assert cli("verdicts.jsonl").out == cli(TRACES).out
