"""Imports follow the layers and form no cycle, and nothing heavy loads before it is needed."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from numbers import Integral
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "gpukmeans"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
# A layer may import only those after it. Any other top-level module is a helper, and imports no layer.
LAYERS = ["__main__", "cli", "plot", "__init__", "estimators", "core", "data", "kernels"]
FORBIDDEN = {
    "core": {"numba", "llvmlite", "cupy", "cupyx", "triton", "dask", "distributed", "sklearn"},
    "data": {"sklearn"},
    "kernels": {"sklearn", "dask", "distributed"},
}
OPTIONAL = {"cupy", "triton", "torch", "dask", "distributed", "matplotlib", "h5py", "zarr"}


def walk_runtime_nodes(node):
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from walk_runtime_nodes(child)


def find_imports(path, walk=ast.walk):
    """The dotted name of everything that a file imports, inside functions too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_forbidden(layer, name):
    library, part, *_ = *name.split("."), None
    if library == "gpukmeans":
        return part in (LAYERS[: LAYERS.index(layer)] if layer in LAYERS else LAYERS)
    return library in FORBIDDEN.get(layer, ()) or (library, part) == ("sklearn", "cluster")


@pytest.mark.parametrize(
    "layer", sorted({path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in MODULES.values()})
)
def test_imports_follow_the_layers(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    if layer == "__init__":
        layer = "plot"  # which the package exports
    assert [
        (path.name, name) for path in files for name in find_imports(path) if is_forbidden(layer, name)
    ] == []


def test_imports_form_no_cycle():
    """Imports for annotations only do not count."""
    graph = {
        module: {
            name if name in MODULES else name.rpartition(".")[0]
            for name in find_imports(path, walk_runtime_nodes)
        }
        for module, path in MODULES.items()
    }
    TopologicalSorter(graph).prepare()  # its CycleError lists the modules


def test_one_module_imports_private_names_of_scikit_learn():
    importers = {
        module
        for module, path in MODULES.items()
        if any(name.startswith("sklearn.") and "._" in name for name in find_imports(path))
    }
    assert importers == {"gpukmeans.estimators.sklearn_private"}


def test_private_names_of_scikit_learn_keep_their_behavior():
    from gpukmeans.estimators.sklearn_private import Interval, StrOptions, validate_parameter_constraints

    constraints = {"count": [Interval(Integral, 1, None, closed="left"), StrOptions({"auto"})]}
    for value in 1, "auto":
        validate_parameter_constraints(constraints, {"count": value}, caller_name="Model")
    for value in 0, 1.5, "other":
        with pytest.raises(ValueError, match=f"'count' parameter of Model must be .* Got {value!r}"):
            validate_parameter_constraints(constraints, {"count": value}, caller_name="Model")


def list_loaded_modules(code):
    script = f"{code}\nimport sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_importing_loads_nothing_optional_and_no_compiler():
    assert not list_loaded_modules("import gpukmeans") & (OPTIONAL | {"numba", "pandas"})


def test_a_small_fit_loads_nothing_optional_and_no_compiler():
    code = "import gpukmeans as g; X, _ = g.datasets.blobs(272, 2, 2); g.KMeans(2).fit(X).predict(X)"
    assert not list_loaded_modules(code) & (OPTIONAL | {"numba"})
