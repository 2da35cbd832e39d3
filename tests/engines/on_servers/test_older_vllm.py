"""The vLLM that verl pins, by itself. tests/trainers runs it under verl."""

import pytest

import weightpulse as wp
from engines.checks import (
    QKV,
    answers,
    follows,
    leaves_a_pause_alone,
    refuses_what_does_not_fit,
    serves_through_bad_downloads,
)
from engines.run import save_model
from support.engines import OlderVllm


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("dense", []),
        ("moe", ["--tensor-parallel-size", 2]),
        ("moe", ["--data-parallel-size", 2]),
    ],
)
def test_it_is_updated_in_place(folder, family, options):
    model = save_model(family, folder / "model")
    with OlderVllm(model, *OlderVllm.EXTENSION, *options, SHIM_UNEVEN_COLLECTIVES=1) as server:
        fresh = answers(server)
        refuses_what_does_not_fit(server, model, folder, fresh)
        run, client = follows(server, model, folder / "run", fresh)
        serves_through_bad_downloads(server, run, client, fresh)
        leaves_a_pause_alone(server, run, client, fresh)

        server.probe("probe_flip", QKV, 0)
        assert client.update(run.go_back()).info.repaired
        assert client.update(run.go_back(), complete=True).was_complete
        assert all(answers(server) == fresh for _ in range(4))

        server.call("sleep", {})
        with pytest.raises(wp.Conflict, match="asleep"):
            client.update(run.step())
        server.call("wake_up", {})
        assert server.logprobs() == fresh
