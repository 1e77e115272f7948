"""How TensorFlow and JAX say that another task of the cluster is gone, and which task it means."""

from __future__ import annotations

import re

_TASK = r"/job:(\w{1,60})/replica:\d{1,9}/task:(\d{1,9})"
_HEARTBEAT = r"/tensorflow\.CoordinationService/Heartbeat"
_UNREACHABLE = "has died or cannot be reached"
_RESTARTED = "was restarted in the middle of the run"

# Which one a task sees depends on what it was doing at the time, so one death can be told in any of these ways.
_SIGNS = (
    # A call to it failed. gRPC's verdict is on the next line: any other is an error that a live task sent.
    (rf"from remote target {_TASK}(?=.{{0,200}}\n.{{0,400}}(?::UNAVAILABLE:|grpc_status\"?:14\b))", _UNREACHABLE),
    # The leader missed its heartbeats. A machine that vanishes closes no socket, and is found only this way.
    (rf"Task {_TASK} heartbeat timeout", _UNREACHABLE),
    (rf"unhealthy \(stopped sending heartbeats\):\s{_TASK}", _UNREACHABLE),
    (r"unhealthy \(stopped sending heartbeats\):\s()(\d{1,9})\b", _UNREACHABLE),  # As JAX says it.
    (rf"{_TASK} unexpectedly tried to connect with a different incarnation", _RESTARTED),
    # It is the leader, which not every TensorFlow names. It does not answer heartbeats, or has forgotten this task.
    (rf"Deadline Exceeded\s(?:.{{0,60}}from remote target {_TASK})?.{{0,60}}{_HEARTBEAT}", _UNREACHABLE),
    (
        rf"registered before sending heartbeat messages(?:.{{0,200}}\n.{{0,60}}from remote target {_TASK})?",
        _RESTARTED,
    ),
)
SIGNS = tuple(pattern for pattern, _ in _SIGNS)


def explain(error: str) -> tuple[str, str]:
    """The cause and the fix, given the message of an error that has one of the signs."""
    # Each live task that passes an error on is added to its end as unavailable too, so the first sign is the true one.
    signs = [(found, fate) for pattern, fate in _SIGNS if (found := re.search(pattern.replace(" ", r"\s"), error))]
    first, fate = min(signs, key=lambda sign: sign[0].start())
    task = f"{first[1] or 'process'} {first[2]}" if first[2] else "the chief (worker 0 if there is none)"
    return (
        f"another task, {task}, {fate}",
        "The fault is probably in that task, so read its report: `mlshim explain JOB_DIR` puts the task that "
        "failed first on top. If it left none, it was killed, as by a preemption or for lack of memory.",
    )
