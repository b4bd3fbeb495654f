"""Runs every example in the manual, page by page, in a scratch directory.

- A `python` block is run as a script.
- In a `console` block each `$ ` line is run by bash and must succeed. Lines under it, if any, must
  match what it prints, with `...` standing for any text. A command that is meant to fail ends in
  `# exit status N`.
- A block under `<!-- file: NAME -->` is saved as NAME for later blocks.
- A block under `<!-- tested by: tests/FILE.py::TEST -->` needs more than a scratch directory, and
  is left to that test. `<!-- needs: NAME -->` skips a page without that module or program.
- `text` and `mermaid` blocks are not examples.
"""

import doctest
import importlib.util
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ENVIRONMENT, ROOT, program

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("pcaps/*.md")]
BLOCK = re.compile(r"(?:^<!-- (file|tested by): (\S+) -->\n+)?^```(\w*)\n(.*?)^```$", re.M | re.S)


def run(command, folder):
    return subprocess.run(
        command,
        cwd=folder,
        env=ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_console(body, folder):
    for step in re.split(r"^\$ ", body.replace("\\\n", ""), flags=re.M)[1:]:
        command, _, expected = step.partition("\n")
        done = run(["bash", "-c", command], folder)
        status = re.search(r"# exit status (\d+)$", command)
        assert done.returncode == (int(status[1]) if status else 0), f"{command}\n{done.stdout}"
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        if expected.strip():
            assert doctest.OutputChecker().check_output(expected, done.stdout, flags), (
                f"{command}\n{done.stdout}"
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, tmp_path):
    text = page.read_text()
    for name in re.findall(r"<!-- needs: (\S+) -->", text):
        importlib.util.find_spec(name) or program(name)
    for name in ("examples", "pcaps", "services"):
        if (ROOT / name).exists():
            shutil.copytree(ROOT / name, tmp_path / name)
    for marker, target, language, body in BLOCK.findall(text):
        if marker == "file":
            (tmp_path / target).write_text(body)
        elif marker == "tested by":
            file, _, test = target.partition("::")
            assert f"def {test}(" in (ROOT / file).read_text()
        elif language == "python":
            (tmp_path / "example.py").write_text(body)
            done = run([sys.executable, "example.py"], tmp_path)
            assert done.returncode == 0, f"{body}\n{done.stdout}"
        elif language == "console":
            run_console(body, tmp_path)
        else:
            assert language in ("text", "mermaid"), f"no test runs this block:\n{body}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
