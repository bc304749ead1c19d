"""`gpukmeans info`."""

from argparse import Namespace

from gpukmeans import __version__
from gpukmeans.kernels.report import describe_backends


def run(args: Namespace) -> None:
    print(f"gpukmeans {__version__}", *describe_backends(), sep="\n")
