"""Write docs/api.md from the docstrings of the exports: `python -m docs.build_api`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpukmeans
from gpukmeans.standardize import Standardization

OUTPUT_PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

<!-- Generated from the docstrings by `python -m docs.build_api`. Do not edit. -->

The models also inherit scikit-learn's `get_params` and `set_params`, and those with `transform` its
`set_output` and `get_feature_names_out`. [The library](library.md#input) lists the accepted array types."""


def iterate_exports() -> Iterator[tuple[str, Any]]:
    """Each public class and function, with its name relative to the package."""
    for name in gpukmeans.__all__:
        export = getattr(gpukmeans, name)
        if not inspect.ismodule(export):
            yield name, export
            continue
        for member_name, function in inspect.getmembers(export, inspect.isfunction):
            if not member_name.startswith("_") and function.__module__.startswith(export.__name__):
                yield f"{name}.{member_name}", function
    yield "standardize.Standardization", Standardization


def iterate_methods(export: Any) -> Iterator[tuple[str, Any]]:
    """The public methods that gpukmeans defines for a class."""
    for name, method in inspect.getmembers(export, callable) if inspect.isclass(export) else ():
        if not name.startswith("_") and method.__module__.startswith("gpukmeans"):
            yield name, method


def get_parameters(export: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(export).parameters.values()
    return [entry.replace(annotation=entry.empty) for entry in parameters if entry.name != "self"]


def parse_docstring(export: Any) -> dict[str, str]:
    """The text of each numpydoc section. The key of the summary is the empty string."""
    parts = ["", *re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(export) or "", flags=re.M)]
    return {title: text.strip() for title, text in zip(parts[::2], parts[1::2], strict=True)}


def parse_fields(section: str) -> list[tuple[str, str, str]]:
    """The name, type and description of each entry in a section such as Parameters."""
    entries = re.findall(r"^(\S.*?)(?: : (.*))?$((?:\n(?: .*|$))*)", section, re.M)
    return [(name, type_name, " ".join(text.split())) for name, type_name, text in entries]


def format_field(name: str, type_name: str, description: str) -> str:
    return f"- `{name}`" + (type_name and f" ({type_name})") + (description and f": {description}")


def format_entry(heading: str, name: str, export: Any) -> Iterator[str]:
    yield f"{heading} {name}"
    signature = str(inspect.Signature(get_parameters(export)))
    # The repr of a module holds the path where it is installed.
    yield "`" + name + re.sub(r"<(?:module|class) '([\w.]+)'[^>]*>", r"\1", signature) + "`"
    for title, text in parse_docstring(export).items():
        if title == "Examples":
            yield f"```pycon\n{text}\n```"
        elif title in ("Parameters", "Attributes", "Returns", "Yields", "Raises"):
            yield f"**{title}**\n\n" + "\n".join(format_field(*field) for field in parse_fields(text))
        else:
            yield (title and f"**{title}**\n\n") + text


def format_link(label: str, heading: str) -> str:
    return f"[`{label}`](#{heading.lower().replace('.', '')})"


def build_reference() -> str:
    """The page. A method that several classes share is described under the first, and linked from all."""
    exports = sorted(iterate_exports(), key=lambda item: item[0] != "KMeans")
    blocks = [INTRODUCTION, ", ".join(format_link(name, name) for name, _ in exports)]
    headings: dict[str, str] = {}
    for name, export in exports:
        links, method_blocks = [], []
        for method_name, method in iterate_methods(export):
            if method.__qualname__ not in headings:
                headings[method.__qualname__] = f"{name}.{method_name}"
                method_blocks += format_entry("###", f"{name}.{method_name}", method)
            links.append(format_link(method_name, headings[method.__qualname__]))
        blocks += format_entry("##", name, export)
        if links:
            blocks += ["**Methods:** " + ", ".join(links), *method_blocks]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(build_reference(), encoding="utf-8")
