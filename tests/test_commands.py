"""Exit statuses, choosing inputs, writing files, help and doctor."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import PRODUCT, TRACES, write

import lastsignal

DEAD, HEALTHY = TRACES / "crash.jsonl", TRACES / "healthy.json"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def test_exit_statuses(cli):
    assert [cli(path).code for path in (HEALTHY, DEAD, write("ls(a)"), "absent")] == [0, 1, 1, 2]
    done = cli("absent", DEAD)
    assert (done.code, "crash" in done.out, "absent: No such file" in done.err) == (2, True, True)


def test_no_path_means_the_newest_trace(cli):
    os.utime(write("end:ok", "traces/old.jsonl"), (1, 1))
    os.utime(write("end!failed", ".lastsignal/traces/new.jsonl"), (2, 2))
    write([{"colour": "red"}], "newer-but-no-trace.jsonl")
    assert json.loads(cli("analyze", "--json").out)["run"] == "new"


def test_the_welcome_screen_fits_50_columns_and_names_what_is_here(cli):
    Path("my_agent.py").touch()
    write("end:ok", "traces/night.jsonl")
    out = cli().out
    assert "python3 my_agent.py" in out
    assert str(Path("traces/night.jsonl")) in out
    assert max(map(len, out.splitlines())) <= 50


def test_run_picks_one_of_a_files_runs(cli):
    path = write([{"event": "agent_end", "trace_id": run, "error": run * 3} for run in "ab"])
    assert "bbb" in cli("show", path, "--run", "b").out
    assert json.loads(cli(path, "--run", "b", "--json").out)["run"] == "b"
    assert "the file holds: a, b" in cli("show", path, "--run", "c").err


def test_a_default_report_replaces_only_its_own(cli):
    first, second = write("end!one", "a/log.jsonl"), write("end!two", "b/log.jsonl")
    paths = [Path(cli("report", path).out.strip()).as_posix() for path in (first, second, first)]
    assert paths == [f"reports/postmortem_{name}.md" for name in ("log", "log-2", "log")]


@pytest.mark.parametrize("option", ["-o", "--html"])
def test_no_output_overwrites_an_input(cli, option):
    path = write("end:ok", "logs/log.jsonl")
    before = path.read_text()
    os.link(path, "alias")
    for named, output in ((path, path), (path, "alias"), ("logs", path)):
        assert cli(named, option, output).code == 2
    assert path.read_text() == before


def test_a_page_inside_the_input_folder_can_be_renewed(cli):
    write("end:ok", "logs/log.jsonl")
    assert [cli("logs", "--html", "logs/new/page.html").code for _ in "12"] == [0, 0]


def test_an_output_that_cannot_be_written(cli):
    Path("file").touch()
    done = cli(DEAD, "-o", "file/report.md")
    assert (done.code, "cannot write" in done.err, "crash" in done.out) == (2, True, True)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_write_that_is_cut_short_leaves_the_old_file(error):
    def lines():
        yield "half"
        raise error

    Path("report.md").write_text("old")
    with pytest.raises((lastsignal.Problem, KeyboardInterrupt)):
        lastsignal.write_file("report.md", lines())
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"report.md": "old"}


@posix
def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PRODUCT, "--no-ai", DEAD], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(os.name != "posix" or not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*PRODUCT, "--no-ai", DEAD], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.count(b"\n"), b"No space" in done.stderr) == (2, 1, True)


@posix
def test_ctrl_c_ends_cleanly():
    os.mkfifo("log")
    child = subprocess.Popen([*PRODUCT, "report", "--no-ai", "log"], stderr=subprocess.PIPE)
    with open("log", "w"):
        child.send_signal(signal.SIGINT)
        assert child.communicate()[1] == b"lastsignal: interrupted\n"
    assert (child.returncode, os.listdir()) == (-signal.SIGINT, ["log"])


def test_help_covers_every_command_rule_and_format(cli):
    for verb in lastsignal.COMMANDS:
        assert f"usage: lastsignal {verb}" in cli("help", verb).out
        assert f"\n  {verb}" in cli("help").out
    for topic, text in lastsignal.TOPICS.items():
        assert cli("help", topic).out.split()[:5] == text.split()[:5]
    for rule in lastsignal.RULES:
        assert rule.id in cli("help", "rules").out
        assert "Quiet" in cli("help", rule.id).out
    assert all(reader.name in cli("help", "formats").out for reader in lastsignal.FORMATS)
    assert cli("help", "nothing").code == 2


def test_doctor(cli):
    done = cli("doctor")
    assert (done.code, done.out.count("✓"), os.listdir()) == (0, 3, [])
    shutil.copy(DEAD, "reports")
    assert cli("doctor").code == 1


@pytest.mark.parametrize("name", ["first.json", "first.log"])
def test_a_report_never_replaces_a_log_that_was_taken_for_its_name(cli, name):
    before = write("ls(a)=x", name).read_text()
    done = cli("--html", name, TRACES / "crash.jsonl")
    assert (done.code, Path(name).read_text()) == (2, before)


def test_a_dash_is_stdout(cli):
    done = cli("report", TRACES / "crash.jsonl", "-o", "-")
    assert (done.out.count("# Autopsy of"), done.out[:4], os.listdir()) == (1, "<!--", [])
    assert cli("run", "-o", "-", "--", "true").code == 2


def test_a_mistyped_command_or_topic_gets_a_suggestion(cli):
    assert "did you mean `analyze`?" in cli("analyse", TRACES / "crash.jsonl").err
    assert "did you mean `formats`?" in cli("help", "fromats").err
    assert "RULE-UNPRODUCTIVE-RETRY-LOOP" in cli("help", "retry", "loop").out


def test_show_takes_an_open_range_and_a_folder_with_one_log(cli):
    write("ls(a)=x say:Done", "trial/log.jsonl")
    Path("trial/notes.txt").write_text("hello")
    assert cli("show", "trial", "1-").out.count("step ") == 2


def test_show_with_no_path_takes_the_newest_trace(cli):
    write("ls(a)=x say:Done.")
    assert cli("show").out.count("\n") == 4
    assert cli("show", "2").out == "step 2 · line 3 · reply · ok\n   Done.\n"
    assert [cli("show", "log.jsonl", steps).code for steps in ("2-1", "two")] == [2, 2]


def test_a_commands_help_fits_a_narrow_terminal(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    assert max(map(len, cli("help", "run").out.split("\n"))) <= 50
