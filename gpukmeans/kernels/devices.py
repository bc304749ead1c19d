"""Whether CuPy and Triton are usable on this machine, and if not, why."""

import functools

MIN_CAPABILITY = 80  # Triton supports no older GPU
MIN_TRITON = (3, 6)


@functools.cache
def get_cuda_unavailable_reason() -> str | None:
    """Why CuPy cannot be used, or None if it can."""
    try:
        import cupy
    except ImportError as error:
        if error.name == "cupy":
            return "CuPy is not installed (add the cuda12 or cuda13 extra, to match the driver)"
        return f"CuPy cannot be imported ({' '.join(str(error).split()).strip('= ')[:300]})"
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        if "InsufficientDriver" in str(error) and (driver_version := get_driver_version()) > (0, 0):
            return (
                f"the driver supports CUDA {format_version(driver_version)}, which is too old for this "
                f"build of CuPy {cupy.__version__} (update the driver, or for CUDA 12 use the cuda12 extra)"
            )
        return f"no CUDA device or driver was found ({error})"
    return None


def get_driver_version() -> tuple[int, int]:
    """The latest CUDA version that the driver supports; (0, 0) if there is no driver."""
    import cupy

    try:
        encoded = cupy.cuda.runtime.driverGetVersion()
    except RuntimeError:
        return 0, 0
    return encoded // 1000, encoded % 1000 // 10


def _parse_version(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")[:2]))


def format_version(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


@functools.cache
def get_triton_unavailable_reason(index: int) -> str | None:
    """Why Triton cannot compile for GPU `index`, or None if it can."""
    import cupy

    capability = int(cupy.cuda.Device(index).compute_capability)
    if capability < MIN_CAPABILITY:
        return f"Triton needs compute capability {MIN_CAPABILITY / 10}, and this card has {capability / 10}"
    try:
        import triton
    except ImportError as error:
        return "Triton is not installed" if error.name == "triton" else f"Triton cannot be imported ({error})"
    if _parse_version(triton.__version__) < MIN_TRITON:
        return f"Triton {triton.__version__} is older than {format_version(MIN_TRITON)}"
    return _select_ptxas(capability)


def _select_ptxas(capability: int) -> str | None:
    """Make Triton use an assembler whose code the driver can load, or return why it has none.

    A driver rejects code from a later major version of CUDA. Triton 3.9 ships the assemblers of CUDA 12 and
    13, and uses the later one from compute capability 9.0 on, whatever the driver.
    """
    import triton

    driver_version = get_driver_version()
    try:
        from triton.backends.nvidia.compiler import get_ptxas

        if _parse_version(get_ptxas(capability).version)[0] <= driver_version[0]:
            return None
        oldest = get_ptxas(MIN_CAPABILITY)
    except (ImportError, RuntimeError):  # the self-test names a missing assembler
        return None
    if _parse_version(oldest.version)[0] > driver_version[0]:
        return (
            f"Triton {triton.__version__} compiles for CUDA {oldest.version}, and the driver supports only "
            f"CUDA {format_version(driver_version)} (update the driver, or install an older Triton)"
        )
    triton.knobs.nvidia.ptxas_blackwell = oldest.path
    return None
