"""What a shard does about another shard's file."""

import pytest

from kernelkiln.run.sharding.peers import Advice, Peers, State, Status


def peers_after(seconds, state=State.WORKING, done=(), begun=(), beats=True):
    """Shard 2's status has been read once a second."""
    peers = Peers()
    peers.expect(False, 0), peers.expect(True, 0)
    for second in range(seconds):
        peers.hear("key", 2, Status("run", second if beats else 7, state, list(done), list(begun)), second)
    return peers


def test_a_status_that_an_old_build_has_left_is_no_sign_of_life():
    peers = peers_after(30, done=["file"], beats=False)
    assert [peers.advice(2, "file", False, 0, now) for now in (1, 30)] == [Advice.WAIT, Advice.STOP]


@pytest.mark.parametrize(
    "status, is_lone, now, advice",
    [
        ({}, False, 100, Advice.WAIT),
        ({}, False, 200, Advice.STOP),
        ({"done": ["file"]}, False, 100, Advice.GO_ON),
        ({"state": State.ENDED}, False, 100, Advice.STOP),
        ({"state": State.WAITING}, False, 100, Advice.GO_ON),
        ({}, True, 100, Advice.GO_ON),
        ({"begun": ["file"]}, True, 100, Advice.WAIT),
        ({"begun": ["file"]}, True, 200, Advice.GO_ON),
    ],
    ids=["at work", "died", "done", "ended", "all wait", "lone", "lone and begun", "lone and died"],
)
def test_advice(status, is_lone, now, advice):
    assert peers_after(100, **status).advice(2, "file", is_lone, 0, now) is advice
