"""A stub for CuPy 14, so that the GPU tests can run on a machine with no GPU.

NumPy does the arithmetic, behind CuPy's restrictions: an array never turns into a NumPy one by itself, mixes
with one, or is used while another of the two devices is current. Fresh memory is filled with arbitrary bytes.
"""

import operator
import os
import re
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

__version__ = "14.0.0"
NOT_IN_CUPY = {
    "vecdot",
    "unstack",
    "insert",
    "spacing",
    "errstate",
    "vector_norm",
    "matrix_norm",
    "ma",
    "test",
}
WAITING = {
    "nonzero",
    "flatnonzero",
    "argwhere",
    "unique",
    "bincount",
}  # their results' sizes depend on values

counts = Counter()  # of "calls", "waits", "launches" and "downloaded bytes"
streams = set()  # the (device, stream) pairs that work was queued on
loaded = []  # the path of every cubin


class _Current(threading.local):
    def __init__(self):
        self.devices, self.streams = [0], [[Stream.null], [Stream.null]]
        self.copies = []  # to the host: they arrive when an event is waited for


class Device:
    compute_capability = os.environ.get("STUB_CAPABILITY", "90")
    mem_info = (8 << 30, 8 << 30)
    attributes = {"MultiProcessorCount": 4}

    def __init__(self, device=None):
        self.id = _current.devices[-1] if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        _current.devices.append(self.id)
        return self

    def __exit__(self, *error):
        _current.devices.pop()

    def synchronize(self):
        _synchronize()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (id(self), Device().id)
        self.uploads = []  # given this stream explicitly: they arrive when it is synchronized

    def __enter__(self):
        _current.streams[Device().id].append(self)
        return self

    def __exit__(self, *error):
        _current.streams[Device().id].pop()

    def synchronize(self):
        _synchronize()
        while self.uploads:
            np.copyto(*self.uploads.pop(0))

    def record(self, event=None):
        event = event or Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event):
        pass


Stream.null = Stream(null=True)
_current = _Current()


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.has_timing, self.seconds = not disable_timing, None

    def record(self, stream=None):
        self.seconds = time.perf_counter()

    def synchronize(self):
        _synchronize()


def get_elapsed_time(start_event, end_event):
    assert start_event.has_timing and end_event.has_timing
    return 1000 * (end_event.seconds - start_event.seconds)


def get_current_stream(device_id=-1):
    return _current.streams[Device().id if device_id == -1 else device_id][-1]


def _synchronize():
    queue("waits", [])
    while _current.copies:
        np.copyto(*_current.copies.pop(0))


def queue(kind, arrays):
    """Note work on the current device and stream."""
    device = _current.devices[-1]
    if any(array.device.id != device for array in arrays):
        raise ValueError("The device where the array resides is different from the current device")
    counts[kind] += 1
    streams.add((device, get_current_stream().ptr))


def _wrap(result, device=None):
    if isinstance(result, tuple | list):
        return tuple(_wrap(item, device) for item in result)
    return ndarray(np.asarray(result), device) if isinstance(result, np.ndarray | np.generic) else result


def _unwrap(value, found, allow_host=False):
    if isinstance(value, tuple | list):
        return type(value)(_unwrap(item, found, allow_host) for item in value)
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, ndarray):
        found.append(value)
        return value.host
    return value


def _on_device(function, waits=False):
    def call(*args, **options):
        if "device" in options:
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument 'device'")
        found = []
        args, options = _unwrap(args, found), {name: _unwrap(value, found) for name, value in options.items()}
        queue("calls", found)
        counts["waits"] += waits
        with np.errstate(all="ignore"):
            result = function(*args, **options)
        return next((array for array in found if array.host is result), _wrap(result))

    return call


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, host, device=None):
        self.host, self.device = host, device or Device()

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "flags", "strides"):
            return getattr(self.host, name)
        if name in ("T", "mT"):
            return ndarray(getattr(self.host, name), self.device)
        if name.startswith("_") or name in ("host", "to_device", "ctypes") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return lambda *args, **options: _on_device(getattr(np.ndarray, name))(self, *args, **options)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.host.ctypes.data, device_id=self.device.id)

    def get(self, stream=None, order="C", out=None, blocking=True):
        counts["waits" if blocking else "calls"] += 1
        streams.add((self.device.id, (stream or get_current_stream()).ptr))  # as in CuPy
        counts["downloaded bytes"] += self.nbytes
        if out is None:
            return self.host.copy()
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        if blocking:
            np.copyto(out, self.host)
        else:
            _current.copies.append((out, self.host.copy()))
        return out

    def set(self, values, stream=None):
        assert (values.shape, values.dtype) == (self.shape, self.dtype) and self.flags.c_contiguous
        if stream is None:
            self.host[...] = values
        else:
            assert stream.device_id in (-1, self.device.id)
            stream.uploads.append((self.host, values))

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_function__(self, function, types, args, options):
        return _on_device(function)(*args, **options)

    def __dlpack__(self, *, dl_device=None, max_version=None, copy=None):
        assert dl_device == (1, 0), "only a copy to the CPU is imitated"
        return self.get().__dlpack__(max_version=max_version)

    def _key(self, key):
        found = []
        key = _unwrap(key, found, allow_host=True)
        if found:
            queue("calls", [self, *found])
        counts["waits"] += any(index.dtype == bool for index in found)
        return key

    def __getitem__(self, key):
        return _wrap(self.host[self._key(key)], self.device)

    def __setitem__(self, key, value):
        _on_device(lambda host, value: host.__setitem__(self._key(key), value))(self, value)

    def __len__(self):
        return len(self.host)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())


def _add_operators():
    def reflected(function):
        return lambda self, other: function(other, self)

    arithmetic = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
    for name in *arithmetic, "and", "or", "xor", "lshift", "rshift":
        setattr(ndarray, f"__{name}__", _on_device(getattr(operator, f"__{name}__")))
        setattr(ndarray, f"__i{name}__", _on_device(getattr(operator, f"__i{name}__")))
        setattr(ndarray, f"__r{name}__", _on_device(reflected(getattr(operator, f"__{name}__"))))
    for name in "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert":
        setattr(ndarray, f"__{name}__", _on_device(getattr(operator, name)))


def _borrowed(module):
    """The module's public names, with its functions moved to the device."""
    names = {
        name: getattr(module, name) for name in module.__all__ if name[0] != "_" and name not in NOT_IN_CUPY
    }
    return {
        name: value
        if isinstance(value, type) or not callable(value)
        else _on_device(value, waits=name in WAITING)
        for name, value in names.items()
        if not isinstance(value, ModuleType) and name not in globals()
    }


def array(values, dtype=None, copy=True, order="K"):
    on_device = isinstance(values, ndarray)
    here = on_device and values.device == Device()
    queue("calls", [])
    host = np.array(values.host if on_device else values, dtype, copy=copy if here else True, order=order)
    return values if here and host is values.host else ndarray(host)


def asarray(values, dtype=None, order="K"):
    return array(values, dtype, None, order)


def asnumpy(values):
    return values.get()


def empty(shape, dtype=float):
    host = np.empty(shape, dtype)
    host.reshape(-1).view(np.uint8)[:] = 0x7B
    return ndarray(host)


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0)


class RawModule:
    """Loads a cubin, and holds each launch to the PTX beside it. Nothing is run."""

    def __init__(self, *, path):
        assert Path(path).read_bytes().startswith(b"\x7fELF")
        self.ptx = Path(path).with_suffix(".ptx").read_text()
        self.max_dynamic_shared_size_bytes = 48 << 10
        loaded.append(path)

    def get_function(self, name):
        self.header = self.ptx.split(f".entry {name}(")[1].partition("{")[0]
        return self

    def __call__(self, grid, block, args, *, shared_mem=0):
        bits = [64 if isinstance(value, ndarray) else 8 * value.itemsize for value in args]
        assert bits == [int(size) for size in re.findall(r"\.param \.[a-z](\d+)", self.header)]
        assert re.search(rf"\.reqntid {block[0]}\b", self.header)
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        queue("launches", [value for value in args if isinstance(value, ndarray)])


def _submodule(name, **contents):
    module = sys.modules[f"cupy.{name}"] = ModuleType(f"cupy.{name}")
    vars(module).update(contents)
    return module


_add_operators()
linalg = _submodule("linalg", **_borrowed(np.linalg))
fft = _submodule("fft", **_borrowed(np.fft))
random = _submodule(
    "random",
    default_rng=lambda seed: SimpleNamespace(
        standard_normal=_on_device(np.random.default_rng(seed).standard_normal)
    ),
)
cuda = _submodule(
    "cuda",
    Device=Device,
    Stream=Stream,
    alloc_pinned_memory=bytearray,
    Event=Event,
    get_current_stream=get_current_stream,
    get_elapsed_time=get_elapsed_time,
    device=_submodule("cuda.device", Device=Device),
    runtime=SimpleNamespace(
        getDevice=lambda: Device().id,
        getDeviceCount=lambda: 2,
        driverGetVersion=lambda: int(os.environ.get("STANDIN_DRIVER_VERSION", "13000")),
        getDeviceProperties=lambda index: {"name": b"Stub", "totalGlobalMem": Device.mem_info[1]},
    ),
)
_from_numpy = _borrowed(np)


def __getattr__(name):
    """NumPy's names stay out of this module's own, where they would hide `any`, `bool` and `abs`."""
    if name == "__all__":
        return [*_from_numpy, "ndarray", "array", "asarray", "empty", "get_default_memory_pool", "cuda"]
    if name not in _from_numpy:
        raise AttributeError(name)
    return _from_numpy[name]
