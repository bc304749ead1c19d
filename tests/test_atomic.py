import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpukmeans.atomic import atomic_path

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and permission bits")


def write_atomically(path, text):
    with atomic_path(path) as temporary:
        temporary.write_text(text)


@pytest.mark.parametrize("initial_files", [{}, {"out.csv": "old"}])
def test_an_interrupted_write_changes_nothing(tmp_path, initial_files):
    for name, text in initial_files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "out.csv") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == initial_files


def test_a_new_file_has_default_permissions(tmp_path):
    (tmp_path / "ordinary").touch()
    with atomic_path(tmp_path / "out.csv.gz") as temporary:
        assert temporary.name.endswith(".csv.gz")
    assert (tmp_path / "out.csv.gz").stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    assert len(list(tmp_path.iterdir())) == 2


@posix_only
def test_a_link_and_its_target_s_permissions_survive(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_atomically(link, "new")
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)


@posix_only
def test_a_pipe_is_written_rather_than_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(pipe.read_text)
        write_atomically(pipe, "rows")
    assert read.result() == "rows"
    assert pipe.is_fifo()


@pytest.mark.parametrize("name", ["missing/out.csv", "."])
def test_errors_name_the_caller_s_path(tmp_path, name):
    with pytest.raises(OSError) as caught:
        write_atomically(tmp_path / name, "text")
    assert caught.value.filename == str(tmp_path / name)
