"""Search for a faster model, and keep it only if it passes every check."""

from collections.abc import Sequence
from functools import partial
from math import prod

from onnx import TensorProto

from dbb_onnx.checks.regions import RegionCheck
from dbb_onnx.checks.settings import Settings
from dbb_onnx.passes.base import Pass
from dbb_onnx.pipeline.job import Job, Result
from dbb_onnx.report.record import Tuning, Verification
from dbb_onnx.tune.options import TuneOptions
from dbb_onnx.tune.search import Search, rewritten
from dbb_onnx.tune.winograd import WINOGRAD

LEAST_GAIN = 1.03  # of everything together
TF32_GROWTH = 2  # how many times the default output's error under TF32 a tuned model may have


def tuned(job: Job, default: Result, options: TuneOptions, settings: Settings | None) -> Result:
    """`default` itself unless something is clearly faster and, given `settings`, compares equal in full."""
    tuning = Tuning(options.provider, options.threads)
    search = Search(job, default, tuning, options)
    with search.stopwatch:
        search.try_all()
    best, winners = search.best, search.winners
    del search  # and its sessions
    while settings and tuning.speedup >= LEAST_GAIN:
        best, problem = _verified(job, default, [winners[c.name] for c in tuning.choices], settings, tuning.provider)
        if not problem:
            break
        tuning.notes.append(f"a faster model was dropped{problem.removesuffix('.')}")
        # Winograd alone rounds differently enough to fail a check, so the others may pass without it.
        others = [choice for choice in tuning.choices if not choice.name.startswith(WINOGRAD.name)]
        tuning.choices = others if others != tuning.choices else []
        tuning.speedup = prod(choice.speedup for choice in tuning.choices)
    best = best if tuning.speedup >= LEAST_GAIN else default
    best.report.tuning = Tuning(tuning.provider, tuning.threads, notes=tuning.notes) if best is default else tuning
    return best


def _verified(
    job: Job, default: Result, winners: Sequence[Pass], settings: Settings, provider: str
) -> tuple[Result, str]:
    """The winners applied once more, now with their regions checked; and the end of a sentence on any failure."""
    best, check = default, RegionCheck(settings, regions := Verification())
    for alternative in winners:
        best = rewritten(best, alternative, partial(job.view, best.model), [], check) or best
    comparisons = [] if regions.faults else job.compare(best, settings)
    if failure := Verification(comparisons, faults=regions.faults).failure():
        return best, f". {failure}"
    if provider == "cuda" and (failure := _failure_under_tf32(job, default, best, settings)):
        return best, f", as TF32 harms it. {failure}"
    if best.report.verification:
        best.report.verification.comparisons = comparisons
    return best, ""


def _failure_under_tf32(job: Job, default: Result, best: Result, settings: Settings) -> str:
    """CUDA is timed and deployed with TF32, which rounds factors as float16 does. Winograd amplifies that."""

    def compared(result: Result, rtol: float) -> Verification:
        return Verification(job.compare(result, settings._replace(rtol=rtol), tf32=True))

    types = default.report.before.types | default.report.after.types
    least, most = settings.tolerance(types).rtol, settings.tolerance({*types, TensorProto.FLOAT16}).rtol
    return compared(best, min(most, max(least, TF32_GROWTH * compared(default, most).error))).failure()
