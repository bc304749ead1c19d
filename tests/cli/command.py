"""Run the command in the test process."""

import json
from pathlib import Path

import numpy as np

from gpukmeans.cli import main

FAITHFUL = Path(__file__).parents[2] / "examples" / "faithful.csv"
FAITHFUL_X = np.loadtxt(FAITHFUL, delimiter=",", skiprows=1)


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_request:
            status = exit_request.code
        self.out, self.err = self.capsys.readouterr()
        return status

    def __call__(self, *arguments):
        """Assert that the command succeeds, and return its standard output."""
        assert self.run(*arguments) == 0, self.err
        return self.out

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def error(self, *arguments):
        """Assert that the command fails, and return its one-line error message."""
        assert self.run(*arguments) != 0
        assert self.out == ""
        assert self.err.startswith("gpukmeans: error: ") and self.err.count("\n") == 1
        assert "GPUKMEANS_DEBUG" not in self.err
        return self.err


def write_file(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name
