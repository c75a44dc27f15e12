"""Every example in the manual is run beside a copy of the sample, or says why it is not.

A `python` block runs. An `sh` block runs if each of its lines is a `dbb-onnx` command. Any other block of commands
must directly follow a line `<!-- not run: reason -->`; its `dbb-onnx` commands still run if they need only the sample.
"""

import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers import ROOT, SAMPLE, command

from dbb_onnx import apply_passes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *<!-- not run: \S.* -->\n)? *```(\w*)\n((?s:.*?))^ *```", re.MULTILINE)
SHELL_LINE = r"(\$ )?(\w+=\S+ )*(dbb-onnx|pip|python3?|pytest|torchrun|git|cd|\.ci/run)( |$)"
PYTHON_LINE = r"import \w|from \S+ import |([\w, ]+ = )?[\w.]+\(.*\)$"


class Block(NamedTuple):
    line: int
    language: str
    code: str
    is_marked: bool

    def commands(self):
        lines = self.code.replace("\\\n", " ").replace("&&", "\n").splitlines()
        return [line.strip() for line in lines if line.strip() and not line.strip().startswith("#")]

    def own_commands(self):
        """The arguments of each `dbb-onnx` command."""
        return [shlex.split(line, comments=True)[1:] for line in self.commands() if line.startswith("dbb-onnx ")]

    def runs(self):
        is_all_ours = self.language == "sh" and len(self.own_commands()) == len(self.commands())
        return not self.is_marked and (self.language == "python" or is_all_ours)

    def lacks_its_mark(self):
        if self.is_marked or self.runs() or self.language == "onnx":
            return False
        return self.language == "sh" or any(re.match(f"{SHELL_LINE}|{PYTHON_LINE}", line) for line in self.commands())


def blocks(text):
    return [
        Block(text.count("\n", 0, found.start(2)) + 1, found[2], found[3], is_marked=bool(found[1]))
        for found in FENCE.finditer(text)
    ]


def has_examples(page):
    return any(block.runs() or block.own_commands() for block in blocks(page.read_text()))


def has_what_it_needs(arguments):
    files = [word for word in arguments if word.endswith((".onnx", ".npy", ".npz", ".so"))]
    if arguments[0] == "optimize":
        del files[1:2]  # the output
    return "cuda" not in arguments and all(Path(name).exists() for name in files)


@pytest.fixture(scope="module")
def merged():
    return apply_passes(SAMPLE).SerializeToString()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_examples(page, merged, in_tmp_path):
    Path("models").mkdir()
    shutil.copy(SAMPLE, "models")
    Path("merged.onnx").write_bytes(merged)
    names = {}
    for block in blocks(page.read_text()):
        if block.language == "python" and block.runs():
            exec(block.code, names)
        for arguments in block.own_commands():
            if block.runs() or has_what_it_needs(arguments):
                result = command(*arguments)
                assert result.exit_code == 0, result.output
    for name in (name for name in list(names) if name.startswith("test_")):
        names[name]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_block_that_is_not_run_says_why(page):
    unmarked = [f"{page.name}:{block.line}" for block in blocks(page.read_text()) if block.lacks_its_mark()]
    assert not unmarked, "these must directly follow a line <!-- not run: reason -->"


@pytest.mark.parametrize(
    ("before", "language", "code", "runs", "lacks_its_mark"),
    [
        ("", "python", "print(1)", True, False),
        ("", "sh", "dbb-onnx passes\n# a comment\ndbb-onnx inspect \\\n  a.onnx", True, False),
        ("", "sh", "make && dbb-onnx passes", False, True),
        ("", "text", "EXAMPLES=7 pytest", False, True),
        ("", "text", "model = convert(net)", False, True),
        ("", "text", "Merged 4 blocks.", False, False),
        ("<!-- not run: it downloads -->\n", "python", "download()", False, False),
        ("<!-- not run: it downloads -->\n\n", "sh", "pip install .", False, True),
        ("<!-- not run: -->\n", "sh", "pip install .", False, True),
    ],
)
def test_which_blocks_run_and_which_need_a_mark(before, language, code, runs, lacks_its_mark):
    (block,) = blocks(f"{before}```{language}\n{code}\n```\n")
    assert (block.runs(), block.lacks_its_mark()) == (runs, lacks_its_mark)


@pytest.mark.parametrize("page", [*PAGES, *sorted((ROOT / "passes").glob("*.md"))], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or anchor in re.sub(r"[^\w\n-]", "", path.read_text().lower().replace(" ", "-"))
