"""The report that users get: the record of a run, with its views as JSON and as a page."""

import json
from dataclasses import asdict

from dbb_onnx.report import wording
from dbb_onnx.report.record import Record

FORMAT = 1
COUNTED = ("nodes", "convs", "parameters", "multiply_adds", "file_bytes", "operators", "operator_counts", "kernels")


class Report(Record):
    def to_json(self) -> str:
        """`docs/reports.md` describes the format."""
        data = {"format": FORMAT, "blocks": self.blocks, **asdict(self), "tidied": dict(self.tidied)}
        del data["deeds"]
        for side in ("before", "after"):
            data[side] = {key: data[side][key] for key in COUNTED}
        data |= {"new_operators": self.new_operators, "new_kernels": self.new_kernels}
        if self.verification:
            data["verification"] |= {"ok": self.verification.ok, "error": self.verification.error}
        text = json.dumps(data, default=sorted)  # sets become lists
        finite = json.loads(text, parse_constant=lambda name: None)  # NaN and Infinity are not JSON
        return json.dumps(finite, indent=1) + "\n"

    def to_html(self) -> str:
        """One page that needs no network and runs no script."""
        from jinja2 import Environment, PackageLoader, StrictUndefined  # here, as it would slow every start

        loader = PackageLoader("dbb_onnx.report", ".")
        pages = Environment(
            loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        pages.filters["figure"] = "{:,}".format
        return pages.get_template("page.html").render(report=self, wording=wording)
