import pytest

from tests.guarded import guard_workspaces


@pytest.fixture(autouse=True, scope="module")
def guarded_workspace():
    with pytest.MonkeyPatch.context() as patch:
        guard_workspaces(patch)
        yield
