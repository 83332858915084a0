"""Code that runs over the stand-in driver of driver.c."""

import ctypes
import os
import sys
from pathlib import Path

from roboeval import PolicySpec


class Foreign:
    """Starts a GPU as JAX would, without torch, and answers with the number of its physical GPU."""

    spec = PolicySpec(inputs={"goal": {"state": "goal"}}, stateful=False)

    def __init__(self, when="made"):
        self.when = when
        self.start("made")

    def start(self, now):
        if now == self.when:
            driver = ctypes.CDLL("libcuda.so.1")
            driver.cuInit(0)
            driver.cuDevicePrimaryCtxRetain(None, 0)
            Path(f"gpu-{os.environ.get('CUDA_VISIBLE_DEVICES')}-{os.getpid()}").touch()

    def predict(self, inputs):
        self.start("called")
        return inputs["goal"]


def list_gpus_in_egl(order):
    """Make EGL list the stand-in's GPUs in this order, and print the one whose display is opened.

    Each of them really draws with this machine's first device.
    """
    from mujoco.egl import egl_ext as egl

    real, open_display = egl.eglQueryDevicesEXT()[0], egl.eglGetPlatformDisplayEXT
    get_address, word = egl.eglGetProcAddress, ctypes.c_void_p
    devices = [ctypes.cast(1 + gpu, egl.EGLDeviceEXT) for gpu in order]

    @ctypes.CFUNCTYPE(ctypes.c_uint, word, ctypes.c_int, ctypes.c_int, word, word)
    def query_binary(device, name, size, value, length):
        if name == 0x335C:
            ctypes.memset(value, ord("A") + device - 1, size)
        return name == 0x335C

    def display_of(platform, device, attributes):
        print("draws on", ctypes.cast(device, word).value - 1, file=sys.stderr)
        return open_display(platform, real, attributes)

    ours = {b"eglQueryDeviceBinaryEXT": ctypes.cast(query_binary, word).value}
    egl.eglGetProcAddress = lambda name: ours.get(name) or get_address(name)
    egl.eglQueryDevicesEXT, egl.eglGetPlatformDisplayEXT = lambda most=10: devices, display_of
    egl.kept = query_binary
