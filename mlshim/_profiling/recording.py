"""One run of the TensorFlow 2 profiler: whether it may start, and how its files reach the log folder."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable

from mlshim._core import notices
from mlshim._core.urls import is_remote
from mlshim._profiling import check, events


def profiler_may_start() -> bool:
    """Check CUPTI, and warn if it failed. This profiler cannot be told to leave the GPU alone: it is all or nothing."""
    verdict = check.verdict()
    if verdict.dangerous:
        notices.warn_once(f"not starting the profiler, which would take the job down.\n{verdict.finding}")
    elif not verdict.finding:
        notices.warn_once(f"profiling goes ahead, but expect no GPU events.\n{verdict.finding}")
    return not verdict.dangerous


class Recording:
    """The profiler writes into `folder`. For a bucket that is a local one, so that the profile can be looked at, and
    is uploaded with the checksums and deadlines that TensorFlow's own client lacks."""

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self._logdir = self.folder = os.fsdecode(logdir)
        if is_remote(self._logdir):
            from mlshim._mirror import area

            self.folder = area.current().temporary()  # Not made yet: Keras starts and drops a profiler to warm it up.

    def save(self, export: Callable[[], object]) -> None:
        """Call `export`, which makes the profiler write, and deliver what it wrote."""
        before = self._profiles()
        export()
        events.review_profile([path for path, _ in self._profiles() - before])
        if is_remote(self._logdir) and os.path.isdir(self.folder):
            from mlshim._files.staging import staged

            with staged(self._logdir.rstrip("/") + "/", "w") as local:
                os.replace(self.folder, local)

    def _profiles(self) -> set[tuple[str, int]]:
        # With their times, since runs are named by the second and a quick one overwrites the last.
        paths = glob.glob(os.path.join(glob.escape(self.folder), "plugins", "profile", "*", "*.xplane.pb"))
        return {(path, os.stat(path).st_mtime_ns) for path in paths}
