"""The random state and the runs of one fit, saved periodically so that an interrupted fit can resume.

The file is laid out as a model file is: a ZIP of one JSON document and .npy arrays, with no pickle.
The string keys in this module are the file format, and must not change.
"""

import copy
import hashlib
import json
import os
import time
import zipfile
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence
from sklearn.utils import check_random_state

from gpukmeans.arrays import to_numpy
from gpukmeans.atomic import atomic_path
from gpukmeans.core.fingerprint import compute_fingerprint
from gpukmeans.core.loop import IterationResult, Model, MultiStartState, RunState, find_best_run
from gpukmeans.core.mixture import Mixture
from gpukmeans.data.source import Source
from gpukmeans.estimators.serialization import decode_value, encode_value

FORMAT, DOCUMENT = "gpukmeans checkpoint 1", "checkpoint.json"
IGNORED_SETTINGS = {"algorithm", "checkpoint", "copy_x", "device", "kernels", "n_jobs", "verbose"}
MAX_SAVE_TIME_FRACTION = 0.05  # of the fit's time


class _NoEntropy(ISeedSequence):
    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return [0] * n_words


def _make_random_state(seed: Any) -> np.random.RandomState:
    """`RandomState(seed)` first hashes entropy that it discards, which costs 10% of a small fit."""
    if not isinstance(seed, int):
        return check_random_state(seed)
    rng = np.random.RandomState(np.random.MT19937(_NoEntropy()))  # type: ignore[arg-type]
    rng.seed(seed)
    return rng


class FitContext:
    """The random state of one fit, and the loop over its `n_init` runs."""

    def __init__(self, random_state: Any) -> None:
        self.rng = _make_random_state(random_state)

    def find_best_run(
        self, model: Model, draw_start: Callable[[], Any], n_init: int, max_iter: int
    ) -> Generator[IterationResult, None, RunState]:
        return find_best_run(model, draw_start, n_init, max_iter)


class Checkpoint(FitContext):
    """Resumes from `path` if it exists, and keeps it up to date.

    A model whose steps depend on more than their parameters keeps the rest in its `memory` attribute, a dict.
    """

    def __init__(self, path: str | os.PathLike[str], settings: dict[str, Any], source: Source) -> None:
        super().__init__(settings["random_state"])
        self.path, self.backend = path, source.backend
        described = {
            name: _describe_setting(value) for name, value in settings.items() if name not in IGNORED_SETTINGS
        }
        self.state = self._read_file() if os.path.exists(path) and os.path.getsize(path) else {}
        for name, value in described.items():
            if (saved_value := self.state.get("settings", described).get(name)) != value:
                raise self._make_error(f"was made with other settings ({name}={saved_value}, not {value})")
        if self.state.get("data", data := compute_fingerprint(source)) != data:
            raise self._make_error("was made from other data or weights")
        if self.state:
            self.rng = copy.deepcopy(self.state["first_rng"])  # replays the draws before the first run
        else:
            self.state = {"settings": described, "data": data, "first_rng": copy.deepcopy(self.rng)}
            self._write_file()  # an unwritable path fails before the first iteration

    def find_best_run(
        self, model: Model, draw_start: Callable[[], Any], n_init: int, max_iter: int
    ) -> Generator[IterationResult, None, RunState]:
        starts, next_save_time = MultiStartState(), 0.0
        if saved := self.state.get("starts"):
            starts.finished_count, starts.best_cost = saved["finished"], saved["least"]
            starts.best, starts.current = map(self._restore_run, (saved["best"], saved["current"]))
            self.rng.set_state(self.state["rng"].get_state(legacy=False))
            if self.state["memory"] is not None:
                model.memory = self.state["memory"]  # type: ignore[attr-defined]
        for step in find_best_run(model, draw_start, n_init, max_iter, starts):
            if (start_time := time.monotonic()) >= next_save_time:
                self._save_progress(model, starts)
                next_save_time = start_time + (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION
            yield step
        self._save_progress(model, starts)
        assert starts.best is not None
        return starts.best

    def _save_progress(self, model: Model, starts: MultiStartState) -> None:
        best, current = map(_serialize_run, (starts.best, starts.current))
        saved = {
            "finished": starts.finished_count,
            "best": best,
            "least": starts.best_cost,
            "current": current,
        }
        self.state |= {"starts": saved, "rng": self.rng, "memory": getattr(model, "memory", None)}
        self._write_file()

    def _write_file(self) -> None:
        with atomic_path(self.path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
            state = encode_value(self.state, "state", archive)
            archive.writestr(DOCUMENT, json.dumps({"format": FORMAT, "state": state}))

    def _read_file(self) -> dict[str, Any]:
        with open(self.path, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    document = json.loads(archive.read(DOCUMENT))
                    if document["format"] != FORMAT:
                        raise ValueError("its format is not known")
                    return decode_value(document["state"], archive)
            except Exception as error:  # the ZIP, JSON and .npy parsers raise many exception types
                raise self._make_error(f"is damaged or is not a checkpoint ({error})") from error

    def _restore_run(self, saved: Any) -> RunState | None:
        if saved is None:
            return None
        stored = saved["parameters"]
        parameters = Mixture(*stored) if isinstance(stored, tuple) else self.backend.asarray(stored)
        return RunState(parameters, saved["history"], saved["converged"])

    def _make_error(self, reason: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self.path} {reason}. Delete it or use another path to start over."
        )


def _serialize_run(run: RunState | None) -> dict[str, Any] | None:
    if run is None:
        return None
    return {"parameters": run.parameters, "history": run.history, "converged": run.converged}


def _describe_setting(setting: Any) -> str:
    """Text that differs between settings, and not between processes."""
    if isinstance(setting, np.random.RandomState):
        return f"<RandomState {_hash_bytes(copy.deepcopy(setting).bytes(32))}>"
    if callable(setting):
        return f"<function {getattr(setting, '__qualname__', type(setting).__name__)}>"
    if np.ndim(setting) == 0:
        return repr(setting.item() if isinstance(setting, np.generic) else setting)
    return f"<array {_hash_bytes(to_numpy(setting).astype(np.float64).tobytes())}>"


def _hash_bytes(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]
