"""The examples in the README and the docs run, and their links resolve.

A page's `python` blocks share one namespace, and the `gpukmeans ...` lines of its `sh` blocks run between
them in order. A block right after a `<!-- not run: REASON -->` line is only parsed.
"""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path
from shlex import quote
from textwrap import dedent

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\s+)?^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)
pages = pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))],
    ids=lambda p: p.name,
)


@pages
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for skip_marker, language, indented in BLOCK.findall(page.read_text(encoding="utf-8")):
        code = dedent(indented)
        if language == "python":
            tree = ast.parse(code, page.name)
            if not skip_marker:
                exec(compile(tree, page.name, "exec"), namespace)
        elif language in ("sh", "bash") and not skip_marker:
            for line in re.findall(r"(?:^|&& )gpukmeans (.*)", code.replace("\\\n", " "), re.M):
                command = f"{quote(sys.executable)} -m gpukmeans {line}"
                result = subprocess.run(command, shell=True, capture_output=True, text=True)
                assert result.returncode == 0, f"gpukmeans {line}\n{result.stderr}"


@pages
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", read_prose(page)):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"


def read_prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
