"""How TensorFlow says that another task of the cluster is gone, and which task it means."""

from __future__ import annotations

import re

_TASK = r"/job:(\w+)/replica:\d+/task:(\d+)"
_HEARTBEAT = r"/tensorflow\.CoordinationService/Heartbeat"
_UNREACHABLE = "has died or cannot be reached"
_RESTARTED = "was restarted in the middle of the run"

# Which one a task sees depends on what it was doing at the time, so one death can be told in any of these ways.
_SIGNS = (
    # A call to it failed. gRPC's verdict is on the next line: any other is an error that a live task sent.
    (rf"from remote target {_TASK}(?=.*\n.*(?::UNAVAILABLE:|grpc_status\"?:14\b))", _UNREACHABLE),
    # The leader missed its heartbeats. A machine that vanishes closes no socket, and is found only this way.
    (rf"Task {_TASK} heartbeat timeout", _UNREACHABLE),
    (rf"unhealthy \(stopped sending heartbeats\):\s+{_TASK}", _UNREACHABLE),
    (rf"{_TASK} unexpectedly tried to connect with a different incarnation", _RESTARTED),
    # It is the leader, which not every TensorFlow names. It does not answer heartbeats, or has forgotten this task.
    (rf"Deadline Exceeded\s+(?:.*from remote target {_TASK})?.*{_HEARTBEAT}", _UNREACHABLE),
    (rf"must be registered before sending heartbeat messages(?:.*\n.*from remote target {_TASK})?", _RESTARTED),
)
PATTERN = "|".join(pattern for pattern, _ in _SIGNS)


def explain(match: re.Match[str]) -> tuple[str, str]:
    """The cause and the fix, given the last sign in a text."""
    # Each live task that passes an error on is added to its end as unavailable too, so the first sign is the true one.
    error = match.string[max(0, match.string.rfind("Traceback", 0, match.start())) :]
    signs = [(found, fate) for pattern, fate in _SIGNS if (found := re.search(pattern, error))]
    first, fate = min(signs, key=lambda sign: sign[0].start())
    task = f"{first[1]} {first[2]}" if first[1] else "the chief (worker 0 if there is none)"
    return (
        f"another task, {task}, {fate}",
        "The fault is probably in that task, so read its report: `mlshim explain JOB_DIR` puts the task that "
        "failed first on top. If it left none, it was killed, as by a preemption or for lack of memory.",
    )
