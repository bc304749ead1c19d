"""Imports the real torch in place of this module, and connects it to the CuPy stub."""

import contextlib
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace


@contextlib.contextmanager
def profile(*, activities):
    events = [SimpleNamespace(key="stub_kernel", device_time_total=1500.0, count=3)]
    yield SimpleNamespace(key_averages=lambda: events)


search_path = sys.path[:]
sys.path[:] = [entry for entry in search_path if Path(entry) != Path(__file__).parent]
del sys.modules["torch"]
try:
    torch = import_module("torch")
finally:
    sys.path[:] = search_path
torch.from_dlpack = lambda array: torch.from_numpy(array.host)
torch.profiler.profile = profile
