"""Analyse logs on a Dask cluster, then merge the verdicts into one summary and one page.

    python3 examples/on_dask.py logs/*.jsonl > verdicts.jsonl
    python3 lastsignal.py verdicts.jsonl --html ofrenda.html

Needs `dask[distributed]`, with Last Signal installed and the logs readable on every worker.
"""

import sys

from dask.distributed import Client

import lastsignal


def verdicts(path):
    try:
        return [autopsy.to_json() for autopsy in lastsignal.autopsies(path)]
    except lastsignal.Problem as problem:
        print(problem, file=sys.stderr)
        return []


if __name__ == "__main__":
    with Client(dashboard_address=None) as client:  # or Client("tcp://scheduler:8786")
        for lines in client.gather(client.map(verdicts, sys.argv[1:], pure=False)):
            sys.stdout.writelines(line + "\n" for line in lines)
