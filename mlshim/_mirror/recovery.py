"""What the parent of `mlshim run` does with the mirror once the trainer has ended."""

from __future__ import annotations

from mlshim._mirror import area, draft, holds, sweeps  # noqa: F401 (`holds` takes part in leaving)
from mlshim._mirror.rescue import rescue_for_the_dead


def recover(scratch: str, *, exited_well: bool = False, alone: bool = True) -> None:
    """Store what dead processes owed, and set aside what was cut short. Unless `alone`, another run shares the link."""
    place = area.of_parent(scratch)
    place.join()
    for each in draft.every(place):
        each.finish_for_the_dead(exited_well=exited_well)
    rescue_for_the_dead(scratch)
    sweeps.sweep(ended_well=exited_well)
    sweeps.sweep(ended_well=False, even_if_open=alone)  # What is still open may be half written.
    place.leave()
