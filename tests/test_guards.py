"""--timeout, --stall and --stop-on-loop stop the stuck, and spare the healthy."""

import os
import sys
from pathlib import Path

import pytest
from supervised import RUN, agent, recorded, run

import lastsignal

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def is_gone(pid):
    state = Path(f"/proc/{int(pid)}/stat")
    return not state.exists() or ") Z " in state.read_text()


def test_a_guard_spares_a_process_that_has_taken_over_an_id():
    known = [(10, "monday"), (11, "monday"), (12, "monday")]
    table = {(11, "friday"): 1, (20, "friday"): 11, (12, "monday"): 1, (21, "friday"): 12}
    assert lastsignal.with_descendants(known, table) == [(12, "monday"), (21, "friday")]


@linux
@pytest.mark.parametrize("script", ["sleep 30 & echo $!; wait", "(sleep 30 & echo $!); sleep 30"])
def test_a_guard_stops_what_the_agent_started_even_after_a_double_fork(script):
    done = run([*RUN, "--timeout", "1", "--", "sh", "-c", script])
    assert (done.returncode, is_gone(done.stdout)) == (124, True)


def test_a_timeout_is_titled_as_the_time_limit():
    done = run(agent("time.sleep(30)", "--timeout", "0.3"))
    assert (done.returncode, recorded().cause) == (124, "max_steps")
    assert (b" time limit  " in done.stderr, b"max steps" in done.stderr) == (True, False)


BYSTANDERS = """
import asyncio, threading
def beat():
    while True: print("alive at", time.time()); time.sleep(0.1)
async def keep_alive(): await nap()
async def nap():
    while True: await asyncio.sleep(9)
def fetch(): time.sleep(30)
async def afetch(): await asyncio.sleep(30)
async def main(work):
    task = asyncio.create_task(keep_alive())
    await work()
threading.Thread(target=beat, daemon=True).start()
"""
STUCK = {
    "main thread": ("fetch()", "fetch() at agent.py:9"),
    "worker thread": ("threading.Thread(target=fetch).start()", "fetch() at agent.py:9"),
    "task": ("asyncio.run(main(afetch))", "afetch() at agent.py:10"),
    "gathered task": (
        "asyncio.run(main(lambda: asyncio.gather(afetch())))",
        "afetch() at agent.py:10",
    ),
    "task with a deadline": (
        "asyncio.run(main(lambda: asyncio.wait_for(afetch(), 99)))",
        "afetch() at agent.py:10",
    ),
    "thread under a task": (
        "asyncio.run(main(lambda: asyncio.to_thread(fetch)))",
        "fetch() at agent.py:9",
    ),
}


@pytest.mark.parametrize("kind", STUCK)
def test_a_stall_names_the_stuck_function_despite_a_heartbeat(kind):
    code, place = STUCK[kind]
    done = run(agent(BYSTANDERS + code, "--stall", "1.5"))
    assert (done.returncode, recorded().cause, b"0x0" in done.stderr) == (124, "hang", False)
    assert f" in {place}" in recorded().summary


def test_a_tool_that_reports_progress_is_no_stall():
    code = "print('[tool_call] tool=load')\nfor n in range(25): print('row', n); time.sleep(0.1)"
    assert run(agent(code, "--stall", "1.5")).returncode == 0


def test_a_process_that_has_no_tap_can_stall():
    assert run([*RUN, "--stall", "0.2", "--", "sleep", "30"]).returncode == 124
    assert recorded().cause == "hang"


@pytest.mark.parametrize(("page", "status"), [("1", 124), ("{n}", 0)])
def test_stop_on_loop(page, status):
    code = f"""
        for n in range(30):
            print(f"[tool_call] tool=read args={page} status=ok output=same"); time.sleep(0.01)
        time.sleep({status} and 30)
    """
    assert run(agent(code, "--stop-on-loop")).returncode == status
    assert recorded().cause == ("infinite_loop" if status else None)


@pytest.mark.parametrize(("tool", "status"), [("get_kiln", 0), ("send_mail", 124)])
def test_waiting_between_reads_is_polling_in_any_words_but_between_writes_is_not(tool, status):
    code = f"""
        for n in range(10):
            print("[tool_call] tool={tool} args=7 status=ok output=Aufheizen"); time.sleep(0.2)
    """
    assert run(agent(code, "--stop-on-loop")).returncode == status
