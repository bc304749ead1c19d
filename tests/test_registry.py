"""Every tuned kernel class is in the registry, loads, and is what its backend runs."""

import ast
from importlib import import_module
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

from gpukmeans import kernels
from gpukmeans.kernels import jit_cache
from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.dispatch import choose_backend
from gpukmeans.kernels.registry import CACHE_PROBES, PREDICTION_CACHE_PROBES, TUNED_MODULES

DIRECTORY = Path(kernels.__file__).parent


def find_kernel_classes(package):
    """The module of each class named `...Kernels` in a subpackage, found without importing it."""
    return {
        node.name: f"{kernels.__name__}.{package}.{path.stem}"
        for path in (DIRECTORY / package).glob("*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.ClassDef) and node.name.endswith("Kernels")
    }


@pytest.mark.parametrize("device_kind", ["cpu", "cuda"])
def test_the_registry_lists_exactly_the_tuned_classes(device_kind):
    listed = {name: modules[device_kind] for name, modules in TUNED_MODULES.items() if device_kind in modules}
    assert listed == find_kernel_classes(device_kind)


@pytest.mark.parametrize("device_kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_entry_is_what_the_backend_runs(device_kind):
    backend = choose_backend(np.zeros((1, 12)), ProblemSize(1, 12, 2, "d"), device_kind, "tuned", None)
    interfaces = find_kernel_classes("portable")
    for name, module in find_kernel_classes(device_kind).items():
        interface = getattr(import_module(interfaces[name]), name)
        instance = backend.get(interface)
        assert isinstance(instance, interface)
        assert type(instance).__module__ == module


def test_each_bit_exact_cpu_implementation_has_cache_probes_that_are_kernels():
    modules = find_kernel_classes("cpu")
    expected = {name for name in modules if getattr(import_module(modules[name]), name).is_bit_exact}
    assert set(CACHE_PROBES) == expected
    for probe in " ".join(chain(*CACHE_PROBES.values(), *PREDICTION_CACHE_PROBES.values())).split():
        jit_cache._load_probe(probe)  # raises if the kernel or its parameter was renamed


def test_each_interface_with_an_entry_is_used_outside_its_implementations():
    package = DIRECTORY.parent
    paths = [path for path in package.rglob("*.py") if path.parent.name not in ("cpu", "cuda")]
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in paths)
    assert set(TUNED_MODULES) <= {
        node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)
    }
