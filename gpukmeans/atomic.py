"""Atomic file writes."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, and move what was written there to `path` if the block succeeds.

    The temporary path keeps the suffix of `path`, for writers that choose a format by it. A link is followed,
    an existing file keeps its permissions, and a pipe or device is written directly.
    """
    path = Path(path)
    if path.is_fifo() or path.is_char_device():
        yield path
        return
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".{secrets.token_hex(8)}{''.join(path.suffixes[-2:])}")
    try:
        if target.exists():
            # Renaming would ignore that the target is read-only or a directory, so test that first.
            os.close(os.open(target, os.O_WRONLY))
        temporary_path.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        if target.exists():
            shutil.copymode(target, temporary_path)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
