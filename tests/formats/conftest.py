import pytest

from tests.formats.releases import RELEASES
from tests.system.conftest import cluster, gate

__all__ = ["cluster", "gate"]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param
