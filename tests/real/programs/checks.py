"""A user's own tests of an agent. The file's name keeps them out of this project's suite."""

import desk
import store


def test_an_awkward_refund():
    assert "refunded" in desk.serve(store.TASK)


def test_an_easy_refund():
    assert "refunded" in desk.serve("Refund order 7310")
