"""NVIDIA GPUs, without importing torch or ONNX Runtime."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import sys


@functools.cache
def gpu_count() -> int:
    """The number of NVIDIA GPUs that the driver shows to this process."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def gpu_variables(number: int, device: str) -> dict[str, str]:
    """The environment variables that give a worker one of this machine's GPUs as its only one."""
    if device not in ("auto", "cuda") or gpu_count() < 2:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[: gpu_count()] if visible else list(map(str, range(gpu_count())))
    return {"CUDA_VISIBLE_DEVICES": names[number % len(names)].strip()}


def release_cached_memory() -> None:
    """Free the GPU memory that torch keeps after a model is gone, so that workers can use it."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
