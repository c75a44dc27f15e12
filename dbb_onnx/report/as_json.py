"""A report as JSON. `docs/reports.md` describes the format."""

import json
from dataclasses import asdict
from math import isfinite
from typing import Any

from dbb_onnx.report.record import Report

FORMAT = 1
COUNTED = ("nodes", "convs", "parameters", "multiply_adds", "file_bytes", "operators", "operator_counts", "kernels")


def to_json(report: Report) -> str:
    tidied = dict(report.tidied)
    data = {"format": FORMAT, "blocks": report.blocks, **asdict(report), "tidied": tidied}
    for side in ("before", "after"):
        data[side] = {key: data[side][key] for key in COUNTED}
    data |= {"new_operators": report.new_operators, "new_kernels": report.new_kernels}
    if report.verification:
        data["verification"] |= {"ok": report.verification.ok, "error": report.verification.error}
    return json.dumps(_plain(data), indent=1) + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return list(map(_plain, sorted(value) if isinstance(value, set) else value))
    return None if isinstance(value, float) and not isfinite(value) else value
