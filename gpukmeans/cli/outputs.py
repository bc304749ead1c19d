"""Validate output paths before any work: each must be writable and must not overwrite an input."""

import os
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpukmeans.atomic import atomic_path

SHARD_SUFFIXES = (".npy", ".parquet", ".pq")
_FIGURE_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_OUTPUT_SUFFIXES = {
    "labels": (".csv", ".tsv", ".txt", ".gz", ".parquet", ".xlsx", ".npy", ""),
    "plot": _FIGURE_SUFFIXES,
    "convergence": _FIGURE_SUFFIXES,
    "animate": (".gif",),
    "output": (".png", ".webp", ".tif", ".tiff"),
    "save": None,
    "checkpoint": None,
}


def check_outputs(args: Namespace) -> None:
    options = {name: path for name, path in vars(args).items() if path}
    inputs = [options[name] for name in ("file", "init", "saved_model") if name in options]
    if not os.path.isdir(options.get("scratch", ".")):
        raise ValueError(f"--scratch {args.scratch} is not a directory.")
    outputs: list[str] = []
    for option, suffixes in _OUTPUT_SUFFIXES.items():
        if (path := options.get(option)) is None or (option, path) == ("labels", "-"):
            continue
        target = Path(path)
        if suffixes and target.suffix.lower() not in suffixes:
            raise ValueError(f"--{option} {path}: the name must end in {', '.join(filter(None, suffixes))}.")
        if target.is_dir():
            raise ValueError(f"--{option} {path} is a directory; expected a file name.")
        if not target.parent.is_dir():
            raise ValueError(f"--{option} {path}: there is no directory {target.parent}.")
        if (target.is_file() or not target.exists()) and not os.access(target.parent, os.W_OK):
            raise ValueError(f"--{option} {path}: the directory {target.parent} is not writable.")
        if any(_is_same_file(path, source) for source in inputs):
            raise ValueError(f"--{option} {path} would overwrite the input. Choose another name.")
        is_in_input = any(_is_same_file(str(parent), args.file) for parent in target.resolve().parents)
        if is_in_input and target.suffix.lower() in SHARD_SUFFIXES:
            raise ValueError(f"--{option} {path} would become a shard of the input. Write it elsewhere.")
        if any(_is_same_file(path, other) for other in outputs):
            raise ValueError(f"--{option} {path}: another option writes that file too.")
        if option in ("plot", "convergence", "animate") and not find_spec("matplotlib"):
            raise ValueError(f"--{option} needs Matplotlib: pip install 'gpukmeans[plot]'")
        outputs.append(path)


def save_figure(figure: Any, path: str) -> None:
    with atomic_path(path) as temporary:
        figure.savefig(temporary)


def _is_same_file(path: str, other: str) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.stat(0 if other == "-" else other))
    except OSError:
        return os.path.realpath(path) == os.path.realpath(other)
