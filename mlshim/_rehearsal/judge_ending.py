"""How the trainer ended. This comes last, and speaks of a failure only where no other finding has explained it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence

from mlshim._core.secrets import redact
from mlshim._jobspec.messages import limit
from mlshim._rehearsal import judge_code
from mlshim._rehearsal.attempt import Replica
from mlshim._rehearsal.cluster import is_accelerated
from mlshim._rehearsal.evidence import Evidence, absent_program
from mlshim._rehearsal.observer import under
from mlshim._reports import output, statuses
from mlshim._reports.causes import diagnose
from mlshim._watch.hangs import duration
from mlshim.findings import Finding

_MISSING = re.compile(
    r": (?:(?:No module named|Missing optional dependency) '?([\w.]*\w)|cannot import name '(\w+)' from '([\w.]+)')"
)
_EXCEPTION = re.compile(r"^Traceback \(most recent call last\):\n((?: .*\n)+)(.*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NO_ACCELERATOR = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs are available|CUDA driver version is insufficient|"
    r"no CUDA-capable device|NCCL built in|NCCL is only supported with GPUs|no GPUs found|_cuda_setDevice|"
    r"No supported gpu backend|You requested gpu|`CUDAAccelerator` can ?not run|torch.cuda.is_available\(\) is False|"
    r"Unable to initialize backend '(?:cuda|tpu)'|Unknown backend: 'gpu'|provide a TPU Name|libcuda\.so|"
    r"nvidia-smi|Cannot (?:get|access) (?:CUDA|accelerator)|No visible GPU|support bf16/gpu|assert .*cuda\.is_available"
)
# The refusals that tolerant parsing does away with.
_TOLERATED = re.compile(
    r"(?:option:?|flag) '?(?:--)?(?:job-dir|verbosity)\b|'\d+\.0+'(?: is not a valid integer|$)", re.M
)


def findings(evidence: Evidence, earlier: Sequence[Finding]) -> Iterator[Finding]:
    attempt = evidence.last
    if attempt.culprit:
        yield from _failure(evidence, attempt.culprit, earlier)
        return
    spent, place = duration(attempt.seconds), _standing(evidence)
    if attempt.ending == "finished":
        yield Finding("run", "ok", f"the trainer ended with status 0 after {spent}")
    elif attempt.ending == "hung":
        detail = f"the job did nothing for {duration(attempt.idle)}: no output, no CPU time, no data"
        fix = (
            "The stacks above show what it waits for: often a queue that nothing fills, a lock, or another replica. "
            "Give the wait a timeout. If the wait is meant, raise --hang-after."
        )
        if evidence.cut_down:
            fix = "It may wait for the replicas that do not run here: give their number with --workers."
        yield Finding("hang", "skip" if evidence.cut_down else "fail", detail, fix, place)
    elif attempt.ending == "timed out":
        detail = f"the trainer was still running after {spent}, so what comes later, its last save too, is untried"
        fix = "If that is a loop without an end, mend it. If not, train for less, or raise --time-limit."
        yield limit(detail, fix, place)
    else:
        yield limit(f"you stopped the trainer after {spent}, so what comes later is untried", None, place)


def _standing(evidence: Evidence) -> str | None:
    """The trainer's innermost line in the stacks that were dumped. faulthandler lists the main thread last."""
    for replica in evidence.last.replicas:
        for _, frames in reversed(output.dumped_threads(replica.output)):
            if place := _own_frame(evidence, replica, [(file, str(line)) for file, line, _ in frames]):
                return place
    return None


def _own_frame(evidence: Evidence, replica: Replica, frames: Sequence[tuple[str, str]]) -> str | None:
    folders = [str(replica.code_root / top) for top in evidence.stage.code.tops]
    return evidence.at(next((f"{file}:{line}" for file, line in reversed(frames) if under(file, folders)), None))


def _failure(evidence: Evidence, replica: Replica, earlier: Sequence[Finding]) -> Iterator[Finding]:
    if evidence.explained:
        return
    words = evidence.last_words
    frames, error = (_EXCEPTION.findall(words) or [("", words.rpartition("\n")[2])])[-1]
    place = _own_frame(evidence, replica, _FRAME.findall(frames)) or _standing(evidence)
    if _NO_ACCELERATOR.search("\n".join([*frames.splitlines()[-3:], error])):
        if is_accelerated(evidence.spec, replica.task.pool):
            fix = "Rehearse on a machine that has one, or let the trainer fall back to the CPU."
            yield limit("the trainer needs the job's accelerator, and this machine has none for it", fix, place)
        else:
            fix = "Ask for one, as with accelerator-type=NVIDIA_TESLA_T4, or let the trainer fall back to the CPU."
            yield Finding("accelerator", "fail", "the trainer needs an accelerator, and the job has none", fix, place)
        return
    if evidence.stage.code.is_image and (program := absent_program(words)):
        fix = "Install it here, to rehearse past it."
        yield limit(f"{program} is not on this machine, and whether the image has it is unchecked", fix, place)
        return
    if (known := _known_cause(evidence, error)) is not None:
        # Reading the code beforehand may have found the same fault. Versions and syntax say it better.
        same = known.check in ("protobuf", "python2-code") and "NameError" not in error and "'dict'" not in error
        told = [each for each in earlier if each.status == known.status and each.check == known.check]
        if not any(same or each.cause == known.cause for each in told):
            found = dataclasses.replace(known, where=place)
            is_curable = known.check in ("refused-flag", "flag-value") and _TOLERATED.search(words)
            yield evidence.cured_by_run(found) if is_curable else found
        return
    if re.match(r"(Syntax|Indentation|Tab)Error", error) and any(
        not each and each.check == "syntax" for each in earlier
    ):
        return
    status = statuses.decode(replica.process.returncode, direct=True)
    summary = f"{replica.task.name} exited with status {status.code}" + (f" ({status.signal})" if status.signal else "")
    said = status.meaning if status.signal or not error else redact(error)[:300]
    advice = "Mend the error in the traceback above." if frames and not status.signal else status.fix
    if not frames and not status.signal:
        advice = "Read the trainer's last lines above."
    elif not status.signal and evidence.stage.code.is_image and not evidence.stage.environment.image:
        advice = f"{advice} If it comes of a version that the image does not have, give --image-requirements."
    yield Finding("run", "fail", f"{summary}: {said}", advice, place)


def _known_cause(evidence: Evidence, error: str) -> Finding | None:
    code = evidence.stage.code
    if error.startswith("ImportError") and not _MISSING.search(error):  # A library's own words for what it lacks.
        error = next(reversed(re.findall(r"(?m)^ModuleNotFoundError: .*", evidence.last_words)), error)
    if missing := _MISSING.search(error):
        module = missing[1] or f"{missing[3]}.{missing[2]}"
        if missing[1] or judge_code.on_laptop(module, evidence.spec, code):
            before, as_the_image = evidence.last_words.rpartition(error)[0], bool(evidence.stage.environment.image)
            return judge_code.missing_module(module, before, evidence.spec, code, as_the_image=as_the_image)
    return next(iter(diagnose(evidence.last_words)), None)
