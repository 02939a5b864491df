"""Libraries whose arrays come through DLPack."""

import contextlib
import os

import numpy as np
import pytest


class Foreign:
    """An array of a library that speaks only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return type("Library", (), {"from_dlpack": lambda array: Foreign(np.from_dlpack(array))})


@contextlib.contextmanager
def jax_on(platform):
    """With 64-bit types, or else JAX would narrow them. The test is skipped without JAX or such a device."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if platform == "cpu":  # Otherwise JAX starts on any card too; tests/gpu/jax_cases.py says why it must not.
        jax.config.update("jax_platforms", "cpu")
    elif platform != jax.default_backend():
        pytest.skip(f"JAX has no {platform}")
    jax.config.update("jax_enable_x64", True)
    try:
        with jax.default_device(jax.devices(platform)[0]):
            yield jax
    finally:
        jax.config.update("jax_enable_x64", False)
