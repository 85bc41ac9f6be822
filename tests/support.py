import itertools
import os
import shutil
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

import jiwer
import numpy as np
import psutil
import pytest
import regex

import omni
from omni.media.encode import encode

SILENT_WAV = encode(np.zeros(1600, np.float32), 16_000, "wav")


def give_up(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def program(name, folder="bin"):
    """One that `make test-slow` has fetched, or else from PATH."""
    found = shutil.which(name, path=Path(sys.prefix, name, folder)) or shutil.which(name)
    if not found:
        give_up(f"no {name}; put it on PATH, or install micromamba for `make test-slow` to fetch it with")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def by_name(stats):
    return {stage["name"]: stage for stage in stats["stages"]}


def is_idle(stats):
    busy = any(stage["active"] or stage["queued"] or stage["kv_blocks_used"] for stage in stats["stages"])
    return not (busy or stats["requests"])


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def spoken(*parts):
    """A request with one user message of audio and text."""
    content = [part if isinstance(part, str) else {"type": "audio", "audio": part} for part in parts]
    return {"messages": [{"role": "user", "content": content}]}


def sent(client, port, pieces, request=None, **fields):
    """The events of a request whose input `port` is open."""
    with client.stream(request, open=[port], **fields) as call:
        for piece in pieces:
            call.send(**{port: piece})
        call.end()
        return list(call)


def word_error_rate(reference, hypothesis):
    reference, hypothesis = (
        " ".join(regex.findall(r"[\p{L}\p{N}']+", text.lower())) for text in (reference, hypothesis)
    )
    return jiwer.wer(reference, hypothesis)


def assert_same_reply(one, other):
    assert (one.text, one.finish_reason) == (other.text, other.finish_reason)
    assert replace(one.usage, cached_tokens=0) == replace(other.usage, cached_tokens=0)
    assert one.audio.samples.shape == other.audio.samples.shape
    np.testing.assert_allclose(one.audio.samples, other.audio.samples, atol=1e-4, rtol=0)


def of_kind(events, kind: type[omni.Event]):
    return [event for event in events if isinstance(event, kind)]


class Death(BaseException):
    """No request is blamed for it, so it takes the stage down, with what that had not yet sent."""


def doom(pipeline, name, when, times=1):
    """Make a stage of the local runtime die in the first step for which `when(batch)` holds, also once replaced."""
    runtime = pipeline._runtime
    left = [times]

    def arm(address):
        stage = runtime._hosts[address]._stage
        step = stage.step

        def doomed(batch):
            step(batch)
            if left[0] and when(batch):
                left[0] -= 1
                raise Death

        stage.step = doomed

    for address in list(runtime._hosts):
        if address.stage == name:
            arm(address)
    if times > 1:
        restart = pipeline._router.supervisor._restart
        pipeline._router.supervisor._restart = lambda address: (
            restart(address),
            address.stage == name and arm(address),
        )


def at_step(number):
    steps = itertools.count(1)
    return lambda batch: next(steps) == number
