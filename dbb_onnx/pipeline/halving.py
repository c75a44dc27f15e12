"""A job's conversion to float16, which gives ground until it passes verification."""

from collections.abc import Collection

from onnx import TensorProto

from dbb_onnx.checks.settings import ON_THE_CPU
from dbb_onnx.convert.float16.choice import nodes_named, to_float16
from dbb_onnx.convert.float16.writing import with_half_interface
from dbb_onnx.convert.freeze import with_plain_constants
from dbb_onnx.errors import VerificationError
from dbb_onnx.explain.census import count
from dbb_onnx.graph.flat import flattened
from dbb_onnx.passes.cleanup import remove_copies, remove_neutral
from dbb_onnx.pipeline.driver import Driver
from dbb_onnx.pipeline.job import Job, Result
from dbb_onnx.report.wording import some

SHARES = (1 / 2, 1 / 8, 0)  # of the tolerance, since other inputs and providers round differently


def in_float16(job: Job, result: Result) -> Result:
    flat, sentences = with_plain_constants(flattened(result.model, job.storage)), result.report.conversions
    asked: Collection[str] = job.options.conversions.keep_float32
    asked = asked and nodes_named(asked, job.view(job.source), job.view(flat), result.report.replacements)
    job.asked_for = frozenset([TensorProto.FLOAT16])
    for share in SHARES:
        result.report.conversions = [*sentences]
        converted = _converted(job, Result(flat, result.report), asked, share)
        try:
            job.verify(converted)
            break
        except VerificationError as error:
            if not (share and error.verification and error.verification.mismatches):
                raise
    return converted


def _converted(job: Job, result: Result, asked: Collection[str], share: float) -> Result:
    wanted, report = job.options.conversions, result.report
    model, sentences, wide = to_float16(job.view(result.model), job.feeds, job.settings or ON_THE_CPU, asked, share)
    report.conversions += sentences
    if wanted.float16_io:
        cast, left = with_half_interface(model, wide)
        model = Driver([remove_copies.PASS, remove_neutral.PASS]).run(lambda: job.view(cast)).to_model()
        job.feeds.halved = [v.name for v in cast.graph.input if v.type.tensor_type.elem_type == TensorProto.FLOAT16]
        but = f", except {some(left)}, whose values it cannot hold" if left else ""
        report.conversions.append(f"Its inputs and outputs are float16 too{but}.")
    report.after = count(job.view(model))
    return Result(model, report)
