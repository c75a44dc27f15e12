"""Runs the manual's `python` blocks, and the `dbb-onnx` lines of its `sh` blocks, from a copy of the sample."""

import re
import shlex
import shutil

import pytest
from helpers import ROOT, SAMPLE, command

from dbb_onnx import optimize

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    optimize(shutil.copy(SAMPLE, tmp_path / "models"), "merged.onnx", verify=False)
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, names)
        for line in re.findall(r"(?:^|&& )dbb-onnx (.*)", code, re.MULTILINE) if language == "sh" else ():
            result = command(*shlex.split(line, comments=True))
            assert result.exit_code == 0, result.output
    for name in (name for name in list(names) if name.startswith("test_")):
        names[name]()


@pytest.mark.parametrize("page", [*PAGES, *sorted((ROOT / "passes").glob("*.md"))], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or anchor in re.sub(r"[^\w\n-]", "", path.read_text().lower().replace(" ", "-"))
