"""A call that gets no answer says which object it is waiting for."""

import threading

import pytest
from support.trainers import until

import mlshim
from mlshim import fs
from mlshim._storage import unanswered


def write(url, size):
    with mlshim.open(url, "wb") as file:
        file.write(bytes(size))


def read(url):
    with mlshim.open(url, "rb") as file:
        return file.read()


CALLS = {
    "stat": fs.stat,
    "read": read,
    "small write": lambda url: write(url, 10),
    "write in parts": lambda url: write(url, 18_000_000),
}


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(unanswered.notices, "say", lines.append)
    return lines


@pytest.mark.parametrize(
    ("call", "fault", "op"),
    [
        ("stat", "stall", "stat"),
        ("read", "stall", "read"),
        ("read", 503, "read"),
        ("small write", "stall", "write"),
        ("write in parts", "stall", ("write", "upload_start")),
    ],
)
def test_it_is_named_once_while_it_waits_and_then_goes_on(bucket, local_cloud, monkeypatch, said, call, fault, op):
    url, done = f"{bucket}/data/shard", []
    local_cloud.put(url, b"old")
    fs.exists(url)  # Signs in.
    monkeypatch.setattr(unanswered, "SECONDS", 0.3)
    local_cloud.inject(fault, op=op, times=None)
    thread = threading.Thread(target=lambda: done.append(CALLS[call](url)))
    thread.start()
    until(lambda: said)
    local_cloud.clear_faults()
    thread.join()
    (line,) = said
    assert line.startswith("mlshim: no answer for ") and f" s from {url}" in line
    assert ("(HTTP 503)" in line) == (fault == 503) and done


def test_a_transfer_that_is_long_but_moving_is_not_named(bucket, local_cloud, monkeypatch, said):
    local_cloud.put(f"{bucket}/slow", bytes(5_000_000))
    fs.exists(f"{bucket}/slow")
    monkeypatch.setattr(unanswered, "SECONDS", 1.5)
    local_cloud.shape(bandwidth=2_000_000)
    assert len(read(f"{bucket}/slow")) == 5_000_000 and said == []
