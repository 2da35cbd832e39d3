"""The profiler, against NumPy and in a real browser."""

import itertools
import json
import re
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import weightpulse as wp
from support.programs import cli, cli_json, isolated

HOSTILE = "<img src=x onerror=\"document.title='run'\"></td></script>&amp;.0.weight"


def history(steps=36):
    """Random walks of the bits, so values often return to what they were."""
    rng = np.random.default_rng(0)
    sizes = {"layers.9.weight": 1_100_000, "layers.10.weight": 5000, HOSTILE: 300}
    weights = {
        name: rng.normal(0, 0.02, size).astype(ml_dtypes.bfloat16) for name, size in sizes.items()
    }
    weights |= {"scale": rng.normal(0, 1, 999).astype(np.float32), "counts": np.zeros(50, np.int64)}
    for _ in range(steps):
        yield {name: array.copy() for name, array in weights.items()}
        for array in weights.values():
            bits = array.view(f"i{array.itemsize}")
            places = np.r_[rng.integers(0, 40, 20), rng.integers(0, bits.size, bits.size // 100)]
            bits[places] += rng.choice([-1, 1, 1, -1, 5], places.size).astype(bits.dtype)


def changed(old, new):
    return {
        name: int((old[name].view(f"u{a.itemsize}") != a.view(f"u{a.itemsize}")).sum())
        for name, a in new.items()
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, versions = tmp_path_factory.mktemp("run"), list(history())
    paths = [str(folder / f"checkpoint-{step}.safetensors") for step in range(len(versions))]
    for path, weights in zip(paths, versions, strict=True):
        safetensors.numpy.save_file(weights, path)
    return paths, versions


def test_every_count_equals_numpy(run):
    paths, versions = run
    report = cli_json("profile", *sorted(paths))
    counts = {
        (a, b): changed(versions[a], versions[b])
        for b in range(36)
        for a in range(max(0, b - 32), b)
    }
    elements = sum(array.size for array in versions[0].values())
    assert {
        (pair["old"], pair["new"]): (pair["changed"], pair["elements"]) for pair in report["pairs"]
    } == {(paths[a], paths[b]): (sum(each.values()), elements) for (a, b), each in counts.items()}
    assert counts[0, 2]["counts"] < counts[0, 1]["counts"] + counts[1, 2]["counts"]
    for tensor in report["tensors"]:
        assert tensor["changed"] == [
            sum(counts[a, a + k][tensor["name"]] for a in range(36 - k)) for k in range(1, 33)
        ]
    assert sorted(kind["elements"] for kind in report["kinds"]) == [50, 999, 1_105_300]

    totals, moved, sizes = np.zeros(256, int), np.zeros(256, int), np.zeros(33, int)
    for old, new in itertools.pairwise(versions):
        for name in old.keys() - {"counts"}:
            before, after = (
                each[name].view(f"i{each[name].itemsize}").astype(np.int64) for each in (old, new)
            )
            exponents, differs = before >> (8 * old[name].itemsize - 9) & 255, before != after
            totals += np.bincount(exponents, minlength=256)
            moved += np.bincount(exponents[differs], minlength=256)
            sizes += np.bincount(np.frexp(abs(after - before)[differs])[1] - 1, minlength=33)
    assert [
        (row["exponent"], row["elements"], row["changed"])
        for row in report["exponents"]
        if row["elements"]
    ] == [
        (exponent - 127, totals[exponent], moved[exponent]) for exponent in np.flatnonzero(totals)
    ]
    assert report["step_sizes"] == list(np.trim_zeros(sizes, "b"))
    for codec in ("relative", "absolute"):
        assert report["steps"][7][f"{codec}_bytes"] == len(wp.diff(versions[7], versions[8], codec))
    assert report["bandwidth"]["dense"] == pytest.approx(8 * report["dense_bytes"] / (50 / 9))


def test_a_live_run_and_a_stream_give_the_same_counts(run, tmp_path):
    paths, versions = run
    profiler, publisher = wp.Profiler(), wp.Publisher(tmp_path)
    for step, weights in enumerate(versions[:5]):
        profiler.add(weights, step)
        publisher.publish(weights, step)
        with pytest.raises(wp.SchemaMismatch):
            profiler.add({"other": weights["scale"]}, step)
    reports = [
        each.to_dict() for each in (wp.profile(paths[:5]), profiler.profile(), wp.profile(tmp_path))
    ]
    assert reports[0]["tensors"] == reports[1]["tensors"] == reports[2]["tensors"]
    assert cli_json("profile", tmp_path)["tensors"] == reports[0]["tensors"]
    assert "Patches suit this run" in cli("profile", *paths[:2]).stdout
    cli("profile", paths[0], code=2)


@pytest.mark.parametrize(
    ("picked", "stride", "words"),
    [
        ([0, 1], 1, "a step"),
        ([0, 10], 10, "10 steps"),
        ([8, 4, 0], 4, "4 steps"),
        ([0, 1, 5], 2.5, "about 2.50 steps"),
    ],
)
def test_weights_that_lie_several_steps_apart_do_not_count_as_one(
    picked, stride, words, run, tmp_path
):
    paths, versions = run
    profiler = wp.Profiler()
    for step in picked:
        wp.publish(paths[step], tmp_path / "stream", step)
        profiler.add(versions[step], step)
    stream = tmp_path / "stream"
    for profile in (wp.profile(stream, versions=picked), wp.profile(stream), profiler.profile()):
        report = profile.to_dict()
        assert report["stride"] == stride
        assert f"of the weights change in {words}," in report["verdict"]
        seconds = stride * 50 / 9
        assert report["bandwidth"]["relative"] == pytest.approx(
            8 * report["relative_bytes"] / seconds
        )
        profile.write_html(tmp_path / "page.html")
        for text in (str(profile), (tmp_path / "page.html").read_text()):
            assert bool(re.search(r"\b[1a] step\b", text)) == (stride == 1)


def test_the_optimizer_hook_sees_gradients_and_large_weights():
    model = torch.nn.Embedding(10, 100)
    with torch.no_grad():
        model.weight[:] = 1
        model.weight[:2] = 1e-5
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    profiler = wp.torch.OptimizerProfiler(model, optimizer)
    for _ in range(3):
        model(torch.arange(1, 4)).sum().backward()
        optimizer.step()
    profiler.remove()
    optimizer.step()
    report = profiler.profile().to_dict()
    assert [step["changed"] for step in report["steps"]] == [100] * 3
    assert (report["gradient_density"], report["too_large"]) == (
        pytest.approx(0.3),
        pytest.approx(0.8),
    )


BROWSE = """
import json, sys
from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=sys.argv[1])
    page = browser.new_page(viewport={"width": 420, "height": 800})
    found = {"requests": [], "problems": []}
    page.on("request", lambda request: found["requests"].append(request.url))
    page.on("console", lambda message: found["problems"].append(message.text))
    page.goto(sys.argv[2])
    page.get_by_text("Share changed, by tensor").click()
    lines = [figure.locator("polyline").first for figure in page.locator("figure").all()]
    found |= {
        "title": page.title(),
        "verdict": page.inner_text("#verdict"),
        "names": page.locator("details:last-of-type td:first-child").all_inner_texts(),
        "foreign": page.locator("img, script").count(),
        "lines": [line.bounding_box()["width"] for line in lines],
        "overflow": page.evaluate("document.documentElement.scrollWidth > innerWidth"),
    }
print(json.dumps(found))
"""


def test_the_page_in_a_browser(run, tmp_path):
    page = tmp_path / "report.html"
    report = cli_json("profile", *run[0][:9], "--html", page)
    found = json.loads(
        isolated(
            sys.executable, "-c", BROWSE, shutil.which("chromium"), page.as_uri(), HOME=tmp_path
        )
    )
    assert (found["title"], found["verdict"]) == ("Sparsity profile", report["verdict"])
    assert (found["requests"], found["problems"], found["foreign"], found["overflow"]) == (
        [page.as_uri()],
        [],
        0,
        False,
    )
    assert sorted(found["names"]) == sorted(run[1][0])
    assert len(found["lines"]) == 6
    assert min(found["lines"]) > 100
