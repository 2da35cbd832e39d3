import os
import signal

import pytest


def pytest_collection_modifyitems(items):
    """The longest start first, so that no core is left to finish one alone."""
    longest = ("test_engines", "test_real_model", "test_rllib", "test_study", "frameworks/")
    items.sort(key=lambda item: [part not in item.nodeid for part in longest])


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_works():
    """A shell makes its background jobs ignore SIGINT, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    """Keep the user's cloud accounts out of the tests, and every default on loopback."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower() in {
            "http_proxy",
            "all_proxy",
            "weightpulse_token",
        }:
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost,.localhost")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
