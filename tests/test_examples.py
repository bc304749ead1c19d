"""The examples on embeddings, run on a small file so that nothing is downloaded."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run_example(script, vectors, *options):
        np.save(tmp_path / "vectors.npy", vectors)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr("sys.argv", [script, str(tmp_path / "vectors.npy"), *options])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_recall_matches_an_index_trained_by_faiss(run_example):
    vectors = np.random.default_rng(0).normal(size=(2000, 8))
    output = run_example("faiss_ivfpq.py", vectors, "--lists", "8", "--fragments", "2")
    faiss_recall, gpukmeans_recall = map(float, re.findall(r"recall@10 (\S+)", output))
    assert gpukmeans_recall > faiss_recall - 0.02 > 0.5


def test_known_duplicates_are_removed(run_example):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(700, 64))
    vectors[600:] = 3 * vectors[:100] + rng.normal(size=(100, 64)) / 100
    assert re.findall(r"removes (\d+)", run_example("near_duplicates.py", vectors)) == ["100", "100"]
