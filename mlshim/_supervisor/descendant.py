"""What each Python process beneath `mlshim run` gets, by its kind.

| Kind     | Gets                                                                    |
| trainer  | All of `install()`, and reports. Each rank is a trainer                 |
| launcher | Files, and a report of its exception. Its polling is not watched        |
| helper   | Files                                                                   |
| worker   | What `_core.spawning` brings it                                         |

All of them print their stacks on request.
"""

from __future__ import annotations

import atexit
import os

from mlshim._core import notices, parent_link, settings


def prepare(kind: str) -> None:
    """Never raises."""
    settings.set_tool(False)
    try:
        link = parent_link.to_run()
        if link is None or settings.disabled():  # A daemon has outlived the run, or a script has switched us off.
            return
        link.offer_stacks()
        if kind != "worker":
            _install(kind, link)
    except Exception as exc:
        notices.warn(f"this process runs without mlshim.install(), which failed: {type(exc).__name__}: {exc}")


def _install(kind: str, link: parent_link.ParentLink) -> None:

    from mlshim._core import identity, lifecycle
    from mlshim._install import install

    if kind == "trainer" and lifecycle.is_main_process():
        from mlshim._watch import arm

        if link.is_parent() or not _is_rank():
            link.join(as_trainer=True)
        else:
            link.join_as_rank(name=identity.current().name, own_dir=identity.own_dir(), size=identity.world_size())
            lifecycle.before_threads_are_joined(arm.report_now)  # Before any slow clean-up.
        atexit.register(_say_goodbye, link)
        arm.arm()  # On a laptop too: reports are what `mlshim run` is for.
        install.install()
        return
    beneath_trainer = lifecycle.stand_aside()
    if kind == "launcher" and not beneath_trainer:
        from mlshim._watch import arm

        link.join(as_launcher=True)
        arm.arm(hangs=False)
    atexit.register(link.share_secrets)
    install.install_files()


def _is_rank() -> bool:
    """Vertex AI gives the machine a RANK, which alone makes no process one of several."""
    return "LOCAL_RANK" in os.environ or os.environ.get("RANK", "") != os.environ.get(parent_link.MACHINES_RANK, "")


def _say_goodbye(link: parent_link.ParentLink) -> None:
    """Lets the parent tell `sys.exit` from `os._exit`. A forked child has no link, so it says nothing."""
    link.share_secrets()
    if parent := parent_link.to_parent():
        parent.tell("goodbye")
