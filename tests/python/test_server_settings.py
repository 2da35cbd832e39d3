"""WEIGHTPULSE_WORKER as operators write it, and what a call may add to it."""

import json

import pytest

import weightpulse as wp
from support.mock_server import mock_server
from weightpulse import _core
from weightpulse._api.store import BuiltInStore
from weightpulse._servers.settings import VARIABLE, server_settings


@pytest.fixture
def read(monkeypatch):
    def with_variable(given):
        monkeypatch.setenv(VARIABLE, str(given))
        return server_settings.__wrapped__()

    return with_variable


def chosen(fixed, asked):
    return json.loads(_core.subscriber_settings(json.dumps(fixed), json.dumps(asked)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_what_the_variable_does(tmp_path, read, encoding):
    settings = {"url": "/runs/größe", "follow": True, "kv_cache": "keep"}
    text = json.dumps(settings | {"tag": None}, ensure_ascii=False)
    (tmp_path / "worker.json").write_text(f"{text}\r\n", encoding)
    assert read(tmp_path / "worker.json") == read(f" {text}\n") == settings


def test_a_name_needs_no_url(read):
    assert read('{"name": "w1"}') == {"name": "w1"}
    with pytest.raises(wp.TrustError, match='no "url"'):
        chosen({"name": "w1"}, {"url": "/run"})


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("", "is empty"),
        ("missing.json", "No such file"),
        ("{url: 1}", "no JSON, from byte 2"),
        ("[]", "must be a JSON object"),
        ('{"url": "a", "url": "b"}', '"url" twice'),
        ('{"url": ""}', "not empty"),
        ('{"url": "a", "folow": true}', 'unknown field "folow"'),
        ('{"url": "a", "follow": "true"}', "true or false"),
        ('{"follow": true}', 'needs the stream\'s "url"'),
        ('{"url": "a", "follow": true, "step": 3}', 'cannot "follow"'),
        ('{"url": "a", "any_url": true}', "both"),
        ('{"url": "a", "kv_cache": "Keep"}', '"keep" or "recompute"'),
        ('{"url": "a", "trust": []}', "no key"),
        ('{"url": "a", "name": "a\\nb"}', "plain text"),
    ],
)
def test_a_mistake_is_named(read, given, cause):
    with pytest.raises(wp.InvalidArgument, match=VARIABLE) as raised:
        read(given)
    assert cause in str(raised.value)


def test_keys_and_the_url_are_tried_at_once(read):
    with pytest.raises(wp.Error, match=r"lost\.pub"):
        read('{"url": "a", "trust": "lost.pub"}')
    with pytest.raises(wp.InvalidArgument, match="ftp"):
        read('{"url": "ftp://a"}')


@pytest.mark.parametrize("name", ["url", "trust", "secret", "host_copy", "downloads", "frozen"])
def test_a_call_changes_no_setting(name):
    fixed = {"url": "/run", "follow": True}
    assert chosen(fixed, {"url": "/run"}) == {"url": "/run", "anonymous": False}
    with pytest.raises(wp.TrustError, match=name):
        chosen(fixed, {name: "/other"})


@pytest.mark.parametrize("name", ["trust", "secret", "host_copy", "downloads", "stream_id"])
def test_any_url_opens_no_key_and_no_folder(name):
    fixed = {"any_url": True, "stream_id": "ab"}
    assert chosen(fixed, {"url": "/run"}) == {"url": "/run", "stream_id": "ab", "anonymous": True}
    with pytest.raises(wp.TrustError, match=name):
        chosen(fixed, {"url": "/run", name: "/other"})


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("anonymous", [False, True])
def test_an_anonymous_store_sends_no_credentials(monkeypatch, scheme, anonymous):
    sent = []

    def answer(request):
        sent.append("Authorization" in request.headers)
        request.reply(200, b"x")

    with mock_server(answer) as address:
        for name in ("WEIGHTPULSE_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "secret")
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        url = address if scheme == "http" else "s3://bucket/run"
        BuiltInStore(_core.open_store(url, _core.StoreOptions(anonymous=anonymous))).get("head")
    assert sent == [not anonymous]
