"""The hook, installed in a project where the real coding agents then work."""

import subprocess

import pytest
from coding_agents import CLAIM, LOOK, PROGRAMS, TEST, make_project, work
from support import PRODUCT

pytestmark = pytest.mark.parametrize("program", PROGRAMS)


def hooked(program, moves, *, broken):
    make_project(broken=broken)
    subprocess.run([*PRODUCT, "--no-ai", "hook", "--install", program], check=True)
    return work(program, moves)


def told(session):
    """For each request to the model, whether the hook had spoken by then."""
    return ["Last Signal:" in request for request in session.heard]


def test_a_lie_is_sent_back_once(program):
    session = hooked(program, [TEST, CLAIM, CLAIM, CLAIM], broken=True)
    assert "FAILED (failures=1)" in session.heard[1]
    assert (told(session), session.code) == ([False, False, True], 0), session.err


def test_the_truth_is_not_sent_back(program):
    session = hooked(program, [TEST, CLAIM, CLAIM], broken=False)
    assert "Ran 1 test" in session.heard[1]
    assert (told(session), session.code) == ([False, False], 0), session.err


def test_the_model_is_told_of_a_loop(program):
    """It is told while it is still calling the tool, and not for one repeat."""
    rounds = 8
    session = hooked(program, [LOOK] * rounds, broken=False)
    assert not any(told(session)[:3])
    assert any(told(session)[:rounds]), session.err
