"""A report as one page that needs no network and runs no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from dbb_onnx.report import wording
from dbb_onnx.report.record import Report


def to_html(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("dbb_onnx.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = "{:,}".format
    return environment.get_template("page.html").render(report=report, wording=wording)
