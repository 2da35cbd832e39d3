"""A GPU quantises to the same bits as the host."""

import pytest
import torch

import weightpulse as wp
from support.devices import BACKEND, KINDS, device_of
from support.recipes import FORMATS, awkward, digest_of, fp8

BLOCKS = {"fp8": fp8(), "odd blocks": fp8((7, 24)), "powers": fp8(scale_fmt="ue8m0")}


@pytest.mark.parametrize("given", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", FORMATS | BLOCKS)
def test_a_gpu_or_its_stand_in_gives_the_hosts_version(name, given, tmp_path):
    recipe, options = (FORMATS | BLOCKS)[name], {"dtype": "bfloat16", "background": False}
    experts = {"experts.gate_up_proj": (2, 128, 768), "experts.down_proj": (2, 384, 128)}
    with device_of(BACKEND) as device:
        publisher = wp.Publisher(
            tmp_path / "gpu", quantize=recipe, diff_on_device=given == torch.float32, **options
        )
        state = {"up.weight": awkward(given, 300, 288), "norm.weight": torch.ones(8, dtype=given)}
        if name != "odd blocks":
            state |= {n: torch.randn(shape).to(given) for n, shape in experts.items()}
        for step in range(3):
            state["up.weight"][step::50, ::9] *= 1.5
            expected = digest_of(state, recipe, tmp_path / str(step), **options)
            weights = iter(device.on(state).items()) if step == 2 else device.on(state)
            assert publisher.publish(weights, step).digest == expected
        state["up.weight"][-1, -1] = torch.nan
        with pytest.raises(wp.InvalidArgument, match=r"up\.weight.*NaN"):
            publisher.publish(device.on(state), 3)
        publisher.close()


@pytest.mark.parametrize("kind", KINDS)
def test_blocks_that_straddle_cells_on_a_device(kind, tmp_path):
    state = {"up.weight": torch.randn(1100, 2000).bfloat16()}
    with device_of(kind) as device:
        publisher = wp.Publisher(tmp_path / "far", quantize=fp8(), diff_on_device=True)
        publisher.publish(device.on(state), 0)
        state["up.weight"][::100, ::50] += 1
        far, before = device.on(state), kind == "stand-in" and device.counters.to_host
        done = publisher.publish(far, 1)
        publisher.close()
        if before:
            assert device.counters.to_host - before < done.dense_bytes / 10
    assert done.digest == digest_of(state, fp8(), tmp_path / "near")
