"""Regions, machines and accelerators.

Google adds to all three, so a name is judged by its form, and two names together only where both are known.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from mlshim._core.errors import UserError
from mlshim._flags.grammar import probably_meant

_REGION = re.compile(
    r"(?:us|europe|asia|australia|northamerica|southamerica|me|africa)-"
    r"(?:central|(?:north|south)(?:east|west)?|east|west)[1-9][0-9]?"
)
_USUAL_REGIONS = (
    "us-central1",
    "us-east1",
    "us-west1",
    "europe-west1",
    "europe-west4",
    "asia-east1",
    "asia-southeast1",
)
# In the order of the API's enum, from 1: the SDK sends the number.
ACCELERATORS = (
    *("NVIDIA_TESLA_K80", "NVIDIA_TESLA_P100", "NVIDIA_TESLA_V100", "NVIDIA_TESLA_P4", "NVIDIA_TESLA_T4", "TPU_V2"),
    *("TPU_V3", "NVIDIA_TESLA_A100", "NVIDIA_A100_80GB", "TPU_V4_POD", "NVIDIA_L4", "TPU_V5_LITEPOD"),
    *("NVIDIA_H100_80GB", "NVIDIA_H100_MEGA_80GB", "NVIDIA_H200_141GB", "NVIDIA_B200", "NVIDIA_GB200"),
    "NVIDIA_RTX_PRO_6000",
)
_NEWER_ACCELERATOR = re.compile(r"NVIDIA_(?![AH]100|H200)[A-Z]{1,2}[0-9]00(?:_[0-9]+GB)?|TPU_V?[5-9][A-Z_]*|[0-9]{2}")
_MACHINE = re.compile(
    r"cloud-tpu|(?:[a-z][0-9][a-z]{0,2}|ct[0-9][a-z]*|tpu[0-9][a-z]*)-"
    r"(?:standard|highmem|highcpu|megamem|ultramem|hypermem|highgpu|megagpu|ultragpu|edgegpu|hightpu)-[0-9]+[gt]?"
    r"(?:-[a-z]+)?"
)
_N1_SIZES = {"standard": (4, 8, 16, 32, 64, 96), "highmem": (2, 4, 8, 16, 32, 64, 96), "highcpu": (16, 32, 64, 96)}
_USUAL_MACHINES = (
    *(f"n1-{kind}-{size}" for kind, sizes in _N1_SIZES.items() for size in sizes),
    *("e2-standard-4", "n2-standard-4"),
)
# The types that come with their GPUs.
_BUILT_IN = {
    **{f"g2-standard-{size}": ("NVIDIA_L4", 1) for size in (4, 8, 12, 16, 32)},
    **{f"g2-standard-{12 * count}": ("NVIDIA_L4", count) for count in (2, 4, 8)},
    **{f"a2-highgpu-{count}g": ("NVIDIA_TESLA_A100", count) for count in (1, 2, 4, 8)},
    **{f"a2-ultragpu-{count}g": ("NVIDIA_A100_80GB", count) for count in (1, 2, 4, 8)},
    **{f"a3-highgpu-{count}g": ("NVIDIA_H100_80GB", count) for count in (1, 2, 4, 8)},
    **{f"g4-standard-{48 * count}": ("NVIDIA_RTX_PRO_6000", count) for count in (1, 2, 4, 8)},
    "a2-megagpu-16g": ("NVIDIA_TESLA_A100", 16),
    "a3-megagpu-8g": ("NVIDIA_H100_MEGA_80GB", 8),
    "a3-ultragpu-8g": ("NVIDIA_H200_141GB", 8),
    "a4-highgpu-8g": ("NVIDIA_B200", 8),
    "a4x-highgpu-4g": ("NVIDIA_GB200", 4),
}
# The GPUs that are attached to an N1 machine, and how many it takes.
_ATTACHED = {
    "NVIDIA_TESLA_K80": (1, 2, 4, 8),
    "NVIDIA_TESLA_P4": (1, 2, 4),
    "NVIDIA_TESLA_P100": (1, 2, 4),
    "NVIDIA_TESLA_T4": (1, 2, 4),
    "NVIDIA_TESLA_V100": (1, 2, 4, 8),
}


def _refuse(what: str, name: str, known: tuple[str, ...]) -> UserError:
    meant = probably_meant(name[:80], known)
    advice = f"did you mean {meant}?" if meant else f"write one such as {known[0]}"
    return UserError(f"there is no {what} {name[:80]!r}: {advice}")


def check_region(region: str) -> None:
    if not _REGION.fullmatch(region):
        mended = [each for each in (f"{region}1", region[:-2], region.lower()) if _REGION.fullmatch(each)]
        raise _refuse("region", region, tuple(mended[:1]) or _USUAL_REGIONS)


@dataclass(frozen=True)
class Machine:
    """A `machineSpec`. One that the service would refuse raises UserError."""

    type: str
    accelerator: str | None = None
    accelerator_count: int = 0
    tpu_topology: str | None = None

    @classmethod
    def of(cls, type: str, accelerator: str | None = None, count: int | None = None) -> Machine:
        """With the GPUs that the type implies, or else one of the kind that is named."""
        built_in, number = _BUILT_IN.get(type, (None, int(bool(accelerator))))
        return cls(type, accelerator or built_in, number if count is None else count)

    @property
    def gpus(self) -> int:
        if self.accelerator and not self.accelerator.startswith("TPU"):
            return self.accelerator_count
        return _BUILT_IN.get(self.type, ("", 0))[1]

    @property
    def has_tpu(self) -> bool:
        return "tpu" in f"{self.type} {self.accelerator}".lower() or self.type.startswith("ct")

    def __post_init__(self) -> None:
        kind, count = self.accelerator, self.accelerator_count
        if not _MACHINE.fullmatch(self.type):
            raise _refuse("machine type", self.type, (*_USUAL_MACHINES, *_BUILT_IN))
        family, _, size = self.type.rpartition("-")
        sizes = tuple(each for each in (*_USUAL_MACHINES, *_BUILT_IN) if each.startswith(f"{family}-"))
        if family.startswith(("n1-", "g2-", "a2-")) and sizes and self.type not in sizes:
            raise UserError(f"Vertex AI trains on no {family} machine of size {size}: use {', '.join(sizes)}")
        if kind is None:
            if count:
                raise UserError(f"{count} accelerators are asked for, and no type: name one, such as NVIDIA_TESLA_T4")
            return
        if kind not in ACCELERATORS and not _NEWER_ACCELERATOR.fullmatch(kind):
            raise _refuse("accelerator", kind, ("NVIDIA_TESLA_T4", *ACCELERATORS))
        homes = [machine for machine, (gpu, _) in _BUILT_IN.items() if gpu == kind]
        if self.type in _BUILT_IN:
            gpu, number = _BUILT_IN[self.type]
            if kind in ACCELERATORS and (kind, count) != (gpu, number):
                raise UserError(f"{self.type} comes with {number} {gpu}: ask for that, or change the machine type")
        elif kind in _ATTACHED:
            if not self.type.startswith("n1-"):
                raise UserError(f"{self.type} takes no {kind}: use an N1 machine, such as n1-standard-8")
            if count not in _ATTACHED[kind]:
                raise UserError(
                    f"a machine cannot have {count} {kind}: ask for {' or '.join(map(str, _ATTACHED[kind]))}"
                )
        elif homes and "gpu" not in self.type and not self.type.startswith("g"):
            raise UserError(f"{self.type} takes no {kind}: use a machine that has it, such as {homes[0]}")
