import pytest

from support.devices import BACKEND, KINDS, device_of


@pytest.fixture(params=KINDS)
def device(request):
    """The CUDA backend, and then the portable path."""
    with device_of(request.param) as each:
        yield each


@pytest.fixture
def gpu():
    with device_of(BACKEND) as each:
        yield each


@pytest.fixture(params=["host", *KINDS])
def anywhere(request):
    with device_of(request.param) as each:
        yield each
