"""Values as JSON, with their arrays as .npy members of a ZIP archive. Models and checkpoints use it."""

import io
import os
import zipfile
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from gpukmeans.arrays import to_numpy
from gpukmeans.standardize import Standardization

BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def make_member(name: str) -> zipfile.ZipInfo:
    """A member with no timestamp, so that equal models give equal files."""
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o644 << 16
    return member


def read_member(name: str, archive: zipfile.ZipFile) -> bytes:
    """Read a member and check its CRC. It must be uncompressed, so that the file size bounds its size."""
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"its member {name} is compressed")
    return archive.read(name)


def encode_value(value: Any, name: str, archive: zipfile.ZipFile) -> Any:
    """`value` as JSON, where every object is one {type: contents} pair. Arrays go into the archive."""

    def encode_fields(values: dict[str, Any]) -> dict[str, Any]:
        return {key: encode_value(item, f"{name}.{key}", archive) for key, item in values.items()}

    match value:
        case np.generic():
            return encode_value(value.item(), name, archive)
        case float() if not np.isfinite(value):
            return {"float": repr(value)}
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            items = list(encode_fields({str(i): item for i, item in enumerate(value)}).values())
            return items if isinstance(value, list) else {"tuple": items}
        case dict():
            return {"dict": encode_fields(value)}
        case os.PathLike():
            return os.fspath(value)
        case np.ndarray() if value.dtype == object:
            return {"objects": encode_value(value.tolist(), name, archive)}
        case Standardization():
            return {"standardization": encode_fields({"mean": value.mean, "scale": value.scale})}
        case np.random.RandomState():
            return {"random_state": encode_fields(dict(value.get_state(legacy=False)))}
    if not (is_array_api_obj(value) or hasattr(value, "__array__")):
        raise TypeError(f"Cannot save {name}: model files do not support the type {type(value).__name__}.")
    with archive.open(make_member(f"{name}.npy"), "w", force_zip64=True) as file:
        np.save(file, to_numpy(value), allow_pickle=False)
    return {"array": f"{name}.npy"}


def decode_value(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [decode_value(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    [(tag, contents)] = value.items()
    if isinstance(contents, dict):
        contents = {key: decode_value(item, archive) for key, item in contents.items()}
    match tag:
        case "array":
            return np.lib.format.read_array(io.BytesIO(read_member(contents, archive)), allow_pickle=False)
        case "float":
            return float(contents)
        case "dict":
            return contents
        case "tuple":
            return tuple(decode_value(contents, archive))
        case "objects":
            return np.array(decode_value(contents, archive), dtype=object)
        case "standardization":
            return Standardization(contents["mean"], contents["scale"])
        case "random_state":
            state = np.random.RandomState(BIT_GENERATORS[contents["bit_generator"]]())
            state.set_state(contents)
            return state
    raise ValueError(f"it holds a value of unknown type {tag!r}")
