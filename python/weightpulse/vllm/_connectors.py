"""Which of vLLM's KV connectors store KV beyond the request that made it."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from weightpulse._errors import InvalidArgument
from weightpulse._servers.settings import server_settings

# These hold a request's KV only while it runs, so they need no reset.
_PASSING = {
    "DecodeBenchConnector",
    "ExampleHiddenStatesConnector",
    "HiSparseConnector",
    "MoRIIOConnector",
    "MooncakeConnector",
    "NixlPullConnector",
    "NixlPushConnector",
}


def lasting_kinds(connector: Any) -> list[type]:
    if children := getattr(connector, "_connectors", ()):
        return [kind for child in children for kind in lasting_kinds(child)]
    return [] if connector is None or type(connector).__name__ in _PASSING else [type(connector)]


def check_can_be_cleared(connector: Any) -> None:
    """Refuse a KV connector that has no `reset_cache`, which vLLM would report as reset."""
    for kind in lasting_kinds(connector):
        if kind.reset_cache is KVConnectorBase_V1.reset_cache:  # type: ignore[attr-defined]
            raise InvalidArgument(
                f"the KV connector {kind.__name__} has no reset_cache, so new weights would run on "
                "the old weights' prefixes; start the server without it"
            )
        if server_settings().get("kv_cache") == "keep":
            raise InvalidArgument(
                f"the KV connector {kind.__name__} would store the KV that requests keep from "
                'older weights; leave out "kv_cache", or start the server without the connector'
            )
