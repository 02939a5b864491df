import pytest

from dnnkit.backends.cpu import memory
from dnnkit.core.integers import round_up
from tests.guarded import guarded_bytes


class GuardedBlock:
    """Exactly as large as was asked for, full of NaN, and against a guard page."""

    def __init__(self, size):
        self._owner = guarded_bytes(round_up(size, 64))
        self.address, self.size = self._owner.ctypes.data, size


@pytest.fixture(autouse=True, scope="module")
def guarded_workspace():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "Block", GuardedBlock)
        patch.setattr(memory, "MOST_KEPT_BYTES", -1)
        patch.setattr(memory, "_idle", [])
        yield
