"""The exports are visible to type checkers, and their docstrings are complete, correct and published."""

import ast
import doctest
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpukmeans

PACKAGE = Path(gpukmeans.__file__).parent
reference = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs" / "build_api.py")))
EXPORTS = dict(reference.iterate_exports())
METHODS = {
    method.__qualname__: method
    for export in EXPORTS.values()
    for _, method in reference.iterate_methods(export)
}
DOCUMENTED = EXPORTS | METHODS


def test_the_type_stub_lists_every_export():
    tree = ast.parse((PACKAGE / "__init__.pyi").read_text(encoding="utf-8"))
    modules = {
        alias.asname: node.module
        for node in tree.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    assert modules == {
        name: getattr(getattr(gpukmeans, name), "__module__", "gpukmeans") for name in gpukmeans.__all__
    }
    assert (PACKAGE / "py.typed").exists()


def test_importing_the_package_imports_no_submodule():
    script = "import sys, gpukmeans; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in modules if name.startswith(("gpukmeans.", "numpy", "sklearn"))] == []


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstring_describes_the_parameters_and_the_result(name):
    export = DOCUMENTED[name]
    sections = reference.parse_docstring(export)
    fields = reference.parse_fields(sections.get("Parameters", ""))
    documented = {word for names, _, _ in fields for word in re.findall(r"\w+", names)}
    assert documented == {parameter.name for parameter in reference.get_parameters(export)}
    if not inspect.isclass(export) and inspect.signature(export).return_annotation not in (None, "None"):
        assert sections.keys() & {"Returns", "Yields"}


# The example of the class covers the methods of Standardization.
@pytest.mark.parametrize("name", [name for name in DOCUMENTED if not name.startswith("Standardization.")])
def test_a_docstring_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = reference.parse_docstring(DOCUMENTED[name])["Examples"]
    example = doctest.DocTestParser().get_doctest(source, {}, name, None, 0)
    result = doctest.DocTestRunner(verbose=False).run(example)
    assert result.attempted and not result.failed


def test_the_reference_is_current():
    is_current = reference.OUTPUT_PATH.read_text(encoding="utf-8") == reference.build_reference()
    assert is_current, "run `python -m docs.build_api`"
