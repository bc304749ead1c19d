"""Compile and load the kernels of the named modules in `compile_jobs`, and print what each became, as JSON.

The card is the one that STUB_CAPABILITY names. Launches are checked against the code, but nothing runs.
"""

import json
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import cupy
from triton import knobs

from gpukmeans.kernels.base import ProblemSize
from gpukmeans.kernels.cuda.backend import CudaBackend


def describe(cubin):
    def dump(option):
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, option, cubin], text=True)

    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", dump("-sass"))
    return {
        "name": Path(cubin).stem,
        "registers": int(re.search(r"REG:(\d+)", dump("-res-usage"))[1]),
        "spilled": sum(op.startswith(("STL", "LDL")) for op in instructions),  # a stack frame may be unused
        "shared": json.loads(Path(cubin).with_suffix(".json").read_text())["shared"],
        "instructions": sorted(set(instructions)),
    }


for name in sys.argv[1:]:
    backend = CudaBackend.open(None, 0, "tuned", ProblemSize(1 << 20, 128, 1024, "float32"), None)
    import_module(f"compile_jobs.{name}").launch_kernels(backend)
print(json.dumps([describe(cubin) for cubin in cupy.loaded]))
