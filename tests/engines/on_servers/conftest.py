"""These tests start real servers. test_engines.py runs them in namespaces with only loopback."""

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "only_engine(name): it does not apply to the other engine")


def pytest_collection_modifyitems(items):
    def applies(item):
        only = item.get_closest_marker("only_engine")
        return only is None or only.args[0] == item.callspec.params["engine"]

    items[:] = filter(applies, items)


@pytest.fixture
def folder(tmp_path):
    return tmp_path
