"""The benchmark: python3 tests/bench.py [--logs DIR]... [--scale 0.1] [GROUP...]

Reports whole-process CPU time, the least of five runs, as a ratio to a floor, with peak memory.
The headline is real logs, given with --logs: Claude Code's are also timed with cctx-cli and
proof-of-done, if those are on the PATH. The groups generate their own inputs, to show how the cost
grows. It runs a compiled copy of the product, as an installed one is. `--product` times another
version on the same machine. POSIX only.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import chain
from pathlib import Path

import bench_inputs as inputs

ROOT = Path(__file__).resolve().parent.parent
PYTHON = [sys.executable]
PRODUCT = [*PYTHON, "-m", "lastsignal"]
ANALYZE = [*PRODUCT, "analyze", "--no-ai"]
FLOOR = [*PYTHON, "-c", "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"]
FOLDER_FLOOR = """import json, os, sys
for entry in os.scandir(sys.argv[1]):
    for line in open(entry):
        try: json.loads(line)
        except ValueError: pass"""


def sample(command, **options):
    """The CPU and wall seconds, and the peak MB, of a command and its children."""
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, **options)
    with child.stderr:
        said = child.stderr.read().decode()
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in (0, 1) or "Traceback" in said:  # a crash exits as a death does
        sys.exit(f"exit status {child.returncode} from {command}\n{said}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - start, peak


def compare(commands, repeats=5, **options):
    """The least of each figure for each command. They take turns, so that noise hits all alike."""
    rounds = [[sample(command, **options) for command in commands] for _ in range(repeats)]
    return [tuple(map(min, zip(*own, strict=True))) for own in zip(*rounds, strict=True)]


def measure(command, repeats=5, **options):
    return compare([command], repeats, **options)[0]


def write(lines, name="log.jsonl"):
    with open(name, "w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in lines)
    return name


def generate(lines, name="log.jsonl"):
    """Write in a process of its own: a child's peak memory starts at its parent's."""
    writer = multiprocessing.get_context("fork").Process(target=write, args=(lines, name))
    writer.start()
    writer.join()
    if writer.exitcode:
        sys.exit(f"could not write {name}")
    return name


def report(label, size, cpu, floor, peak):
    print(f"{label:30} {size:6.0f} MB {cpu:6.2f} s {cpu / floor:5.2f}x floor {peak:5.0f} MB peak")


def against_floor(label, lines, command=ANALYZE):
    path = generate(lines)
    (floor, _, _), (cpu, _, peak) = compare([[*FLOOR, path], [*command, path]])
    size = os.path.getsize(path) / 1e6
    report(label, size, cpu, floor, peak)
    return cpu


def main_table(scale):
    against_floor("1 million small native events", inputs.native(scale(1_000_000)))
    against_floor("native, large outputs", inputs.native_large(scale(320_000)))
    against_floor("Claude Code", inputs.claude(scale(112_000)))
    against_floor("Claude Code, as it is saved", inputs.claude_as_saved(scale(90_000)))
    against_floor("Codex", inputs.codex(scale(226_000)))
    against_floor("OTLP", inputs.otlp(scale(23_000)))


def start_up(_):
    path = generate(inputs.native(18))
    imports = [*PYTHON, "-c", "import argparse, dataclasses, json, re"]
    script = [*PYTHON, "lastsignal.py", "--no-ai"]
    for label, command in (("20 events, as a script", script), ("20 events, installed", ANALYZE)):
        (floor, _, _), (cpu, _, _) = compare([imports, [*command, path]], 30)
        print(f"{label:30} {cpu * 1000:6.0f} ms {cpu / floor:5.1f}x the imports")


TRACEBACK = """Traceback (most recent call last):
  File "agent.py", line 12, in <module>
openai.RateLimitError: Error code: 429 - You exceeded your current quota"""


def pasted(scale):
    imports = [*PYTHON, "-c", "import argparse, dataclasses, json, re"]
    for count in (0, scale(500_000)):
        path = generate(
            chain((f"INFO step {n} is done" for n in range(count)), [TRACEBACK]), "a.txt"
        )
        (floor, _, _), (cpu, _, _) = compare([imports, [*ANALYZE, path]])
        label = f"a traceback after {os.path.getsize(path) / 1e6:.0f} MB"
        print(f"{label:30} {cpu * 1000:6.0f} ms {cpu / floor:5.1f}x the imports")


def jobs(scale):
    for number in range(scale(400)):
        shutil.copytree(ROOT / "examples" / "job", f"jobs/{number}")
    count = len(list(Path("jobs").glob("*/*/result.json")))
    cpu, _, peak = measure([*ANALYZE, "jobs"], preexec_fn=keep_to_one_core)
    print(f"{count:,} trial folders: {cpu / count * 1000:.2f} ms each, {peak:.0f} MB peak")


def short_runs(scale):
    against_floor("3,000 message lists", inputs.messages(scale(3000)))
    against_floor("100,000 interleaved runs", inputs.shape(scale(600_000), runs=scale(100_000)))


def shapes(scale):
    kinds = {
        "all identical": (partial(inputs.shape, same=True), 400_000),
        "all failing": (partial(inputs.shape, failing=True), 400_000),
        "all the same failure": (partial(inputs.shape, failing=True, same=True), 400_000),
        "all distinct": (inputs.shape, 400_000),
        "none answered": (partial(inputs.shape, answered=False), 400_000),
        "all in parallel": (inputs.parallel, 400_000),
        "one 50 MB line": (inputs.one_line, 50_000_000),
        "hostile text": (inputs.hostile, 200_000),
    }
    for label, (lines, size) in kinds.items():
        small = measure([*ANALYZE, generate(lines(scale(size // 10)))])[0]
        large = against_floor(label, lines(scale(size)))
        print(f"{'':30} ten times the input takes {large / small:.1f} times as long")
    small, large = (measure([*ANALYZE, generate(inputs.indented(scale(n)))])[0] for n in (4e4, 4e5))
    print(f"{'indented records':30} ten times the input takes {large / small:.1f} times as long")


def readers(scale):
    for path in sorted((ROOT / "tests" / "fixtures").iterdir()):
        against_floor(path.name, inputs.copies(path)(scale(20_000)))


def outputs(scale):
    for label, command in {
        "--json": [*ANALYZE, "--json"],
        "report": [*PRODUCT, "report", "--no-ai", "-o", "report.md"],
        "--html": [*ANALYZE, "--html", "page.html"],
        "show": [*PRODUCT, "show"],
    }.items():
        against_floor(label, inputs.native(scale(200_000)), command)


def folders(scale):
    for label, count, size in (("large", 200, 10_000), ("small", 10_000, 20)):
        os.mkdir(label)
        for number in range(scale(count)):
            lines = inputs.shape(size, failing=True) if number % 4 == 0 else inputs.native(size)
            write(lines, f"{label}/{number}.jsonl")
        command = [*ANALYZE, label, "--html", "page.html"]
        _, wall, peak = measure(command)
        print(f"{scale(count):,} {label} runs: {wall:.2f} s, {peak:.0f} MB in the largest process")
        if hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0))
            one, two = (
                measure(command, preexec_fn=partial(os.sched_setaffinity, 0, cores[:n]))[1]
                for n in (1, 2)
            )
            print(f"    two cores are {one / two:.2f} times as fast as one")


def hook(scale):
    """The installed command line, against the imports that any Python tool would need."""
    sample([*PYTHON, "lastsignal.py", "hook", "--install", "claude"])
    settings = json.loads(Path(".claude/settings.local.json").read_text())
    line = settings["hooks"]["Stop"][0]["hooks"][0]["command"]
    imports = [*PYTHON, "-c", "import argparse, dataclasses, json, re"]
    for shape, lines in {
        "short": inputs.claude(50),
        "long": inputs.claude_as_saved(scale(22_000)),
        "one turn": inputs.claude(scale(28_000)),
    }.items():
        path = generate(lines)
        for event in ("Stop", "PostToolBatch"):
            write([json.dumps({"hook_event_name": event, "transcript_path": path})], "event.json")
            command = ["sh", "-c", f"exec <event.json; {line}"]
            (floor, _, _), (cpu, _, _) = compare([imports, command], 20)
            size = os.path.getsize(path) / 1e6
            label = f"hook, {event}, {shape}, {size:.1f} MB"
            print(f"{label:40} {cpu * 1000:6.0f} ms {cpu / floor:5.1f}x the imports")


def trials(scale):
    for label, tasks in (("four trials a task", None), ("trials of one task", 1)):
        small = measure([*ANALYZE, generate(inputs.scored(scale(1000), tasks))])[0]
        large = against_floor(f"{scale(10_000):,} {label}", inputs.scored(scale(10_000), tasks))
        print(f"{'':30} ten times the input takes {large / small:.1f} times as long")
    for size in (8, scale(5000)):
        sides = (
            generate(inputs.scored(size), "a.jsonl"),
            generate(inputs.scored(size + 1), "b.jsonl"),
        )
        (both, _, _), (cpu, _, peak) = compare([[*ANALYZE, *sides], [*PRODUCT, "compare", *sides]])
        label = f"compare, {size:,} runs a side"
        print(f"{label:30} {cpu:16.2f} s {cpu / both:5.2f}x analyze {peak:3.0f} MB peak")


CALLER = """
import http.server, json, sys, threading, urllib.request
class Model(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200), self.end_headers()
        self.wfile.write(b'{"choices": [{"message": {"content": "ok"}}]}')
    def log_message(self, *_): pass
server = http.server.HTTPServer(("127.0.0.1", 0), Model)
threading.Thread(target=server.serve_forever, daemon=True).start()
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
calls, width = map(int, sys.argv[1:])
for n in range(calls):  # `width` conversations are open at a time, each for four calls
    question = {"role": "user", "content": f"question {n % width} {n // width // 4} " * 100}
    reply = {"role": "assistant", "content": "ok"}
    body = json.dumps({"messages": [question, *[reply, question] * (n // width % 4)]})
    opener.open(f"http://127.0.0.1:{server.server_port}/chat/completions", body.encode()).read()
"""


def supervisor(scale):
    run = [*PRODUCT, "run", "--no-ai", "--"]
    path = generate(inputs.text(n, 74).replace("\n", " ") for n in range(scale(2_450_000)))
    floor, cpu = measure(["sh", "-c", f"cat {path} | cat"], 5)[0], measure([*run, "cat", path], 5)
    size = os.path.getsize(path) / 1e6
    print(f"run, {size:.0f} MB of output: {cpu[0] / floor:.1f}x `| cat`, {cpu[2]:.0f} MB peak")

    def added(calls, width):
        command = [*PYTHON, "-c", CALLER, str(calls), str(width)]
        (bare, _, _), (cpu, _, _) = compare([command, [*run, *command]], 3)
        return (cpu - bare) * 1000

    idle, calls = added(0, 1), scale(4000)
    print(f"run adds {idle:.0f} ms of CPU at start")
    for width in (10, scale(1000)):
        each = (added(calls, width) - idle) / calls
        print(f"    and {each:.2f} ms for each model call, with {width:,} conversations open")


PEERS = {
    "cctx": ["autopsy", "logs", "--since", "36500d"],
    "proof-of-done": ["audit", "logs"],
}


def real_logs(folder, _):
    """All the JSON lines under a folder, unpacked into a flat one, and on one core."""
    os.mkdir("logs")
    is_claude = False
    for number, path in enumerate(sorted(folder.rglob("*.jsonl*"))):
        data = path.read_bytes()
        Path("logs", f"{number}.jsonl").write_bytes(
            gzip.decompress(data) if path.suffix == ".gz" else data
        )
        is_claude = is_claude or b'"parentUuid"' in Path("logs", f"{number}.jsonl").read_bytes()
    size = sum(path.stat().st_size for path in Path("logs").iterdir()) / 1e6
    peers = [name for name in PEERS if is_claude and shutil.which(name)]
    commands = [[*PYTHON, "-c", FOLDER_FLOOR, "logs"], [*ANALYZE, "logs"]]
    commands += [[name, *PEERS[name]] for name in peers]
    (floor, _, _), (cpu, _, peak), *others = compare(commands, preexec_fn=keep_to_one_core)
    report(folder.name, size, cpu, floor, peak)
    for name, (theirs, _, _) in zip(peers, others, strict=True):
        print(f"    {name:36} {theirs:6.2f} s {theirs / cpu:5.2f}x ours")


def keep_to_one_core():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])


GROUPS = {
    f.__name__: f
    for f in (
        main_table,
        start_up,
        hook,
        pasted,
        jobs,
        trials,
        short_runs,
        shapes,
        readers,
        outputs,
        folders,
        supervisor,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--scale", type=float, default=1, help="shrink or grow the inputs")
    parser.add_argument("--product", type=Path, default=ROOT / "lastsignal.py")
    parser.add_argument(
        "--logs", type=Path, action="append", default=[], help="a folder of real ones"
    )
    options = parser.parse_args()
    source = options.product.read_bytes()
    sys.stdout.reconfigure(line_buffering=True)
    groups = [partial(real_logs, folder.resolve()) for folder in options.logs]
    groups += [GROUPS[name] for name in options.groups or (() if groups else GROUPS)]
    for group in groups:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["HOME"] = folder
            Path("lastsignal.py").write_bytes(source)
            subprocess.run([*PYTHON, "-m", "compileall", "-q", "lastsignal.py"], check=True)
            group(lambda size: max(1, int(size * options.scale)))
            os.chdir(ROOT)


if __name__ == "__main__":
    main()
