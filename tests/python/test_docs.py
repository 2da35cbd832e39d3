"""Runs the snippets of the docs, or finds them in an example that other tests run."""

import re
import sys

import pytest
import torch

import weightpulse
from support import ggufs
from support.manual import surroundings
from support.programs import ROOT, isolated
from support.weights import bits

# Other pages use the files that the quick start makes.
MANUAL = sorted(ROOT.glob("docs/*.md"), key=lambda page: (page.stem != "quickstart", page))
PAGES = [
    ROOT / "README.md",
    *(ROOT / name for name in ("CONTRIBUTING.md", "CHANGELOG.md", "study/README.md")),
    ROOT / "examples/cluster/README.md",
    *MANUAL,
]


def snippets(page, language):
    blocks = re.findall(r"^```(\S*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for kind, text in blocks if re.fullmatch(language, kind)]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_python_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = surroundings()
    for snippet in snippets(ROOT / page, "python"):
        exec(snippet.replace("s3://runs/demo", "stream"), names)
    assert (
        weightpulse.digest(names["worker"].state_dict())
        == weightpulse.inspect("stream").versions[-1].digest
    )
    if page != "README.md":
        assert bits(names["old"]) == bits(names["new"])
        assert bits(names["loaded"]) == bits(names["worker"].state_dict())


def test_the_snippet_for_other_engines(tmp_path):
    layer = torch.nn.Linear(64, 64).bfloat16()
    weightpulse.Publisher(tmp_path, background=False).publish(layer, 0)
    names = {"torch": torch, "weightpulse": weightpulse, "url": tmp_path}
    exec(*snippets(ROOT / "docs/engines.md", "python"), names)
    assert bits({"weight": names["fused"][:, :64], "bias": names["fused"][:, 64]}) == bits(
        layer.state_dict()
    )


def test_the_snippet_for_quantised_rollouts(tmp_path):
    names = surroundings() | {"url": tmp_path}
    exec(*snippets(ROOT / "docs/quantization.md", "python"), names)
    dtypes = {each.name: each.dtype for each in weightpulse.inspect(tmp_path).tensors}
    assert dtypes == {"weight": "F8_E4M3", "weight_scale_inv": "F32", "bias": "BF16"}


def test_the_snippet_for_fleets(tmp_path):
    names = surroundings() | {"url": tmp_path}
    exec(*snippets(ROOT / "docs/fleet.md", "python"), names)
    assert [(each.name, each.lag) for each in names["publisher"].workers()] == [("gpu-3", 0)]


def test_the_page_of_errors_quotes_real_messages():
    files = [*ROOT.glob("src/**/*.*"), *ROOT.glob("python/weightpulse/**/*.py")]
    source = "".join(path.read_text() for path in files)
    source = re.sub(r'"\s+"', "", source)
    page = (ROOT / "docs/reference.md").read_text()
    remedies = page[page.index("## From a message to its remedy") : page.index("## Limits")]
    cells = re.findall(r"^\| (`.*?) \|", remedies, re.MULTILINE)
    quoted = re.findall(r"`(.*?)`", "".join(cells))
    assert len(quoted) > 30
    assert [words for words in quoted if words not in source] == []


def test_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = {}
    exec(*snippets(ROOT / "docs/quickstart.md", "python"), made)
    assert weightpulse.digest(tmp_path / "step-70") != weightpulse.digest(tmp_path / "step-71")
    for step in (70, 71):
        ggufs.write(tmp_path / f"step-{step}.gguf", step)
    script = "".join(snippet for page in PAGES for snippet in snippets(page, "sh"))
    # tests/engines runs `update`, which needs real servers.
    (tmp_path / "commands").write_text(
        re.sub(r"^(make|weightpulse update) .*\n", "", script, flags=re.MULTILINE)
    )
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    weightpulse.publish(tmp_path / "step-71", tmp_path / "run", 71)
    posts = isolated(sys.executable, ROOT / "tests/python/paste_commands.py", tmp_path)
    assert (
        '/update_weights_from_disk {"model_path": "/dev/shm/model", "weight_version": "1"}' in posts
    )
    assert "/resume" in posts
    assert (tmp_path / "model.gguf").read_bytes() == (tmp_path / "step-71.gguf").read_bytes()
    assert weightpulse.digest(tmp_path / "best-model") == weightpulse.digest(tmp_path / "step-70")
    names = ("step-71", "rebuilt-71", "worker", "model")
    assert {weightpulse.digest(tmp_path / name) for name in names} == {
        weightpulse.digest(made["weights"])
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_command_escapes_those_tests(page):
    assert not re.search(
        r"^[^\s=]*\s*weightpulse ", "".join(snippets(page, "(?:text)?")), re.MULTILINE
    )
    for target in re.findall(r"(?:`|^)make ([\w-]+)", page.read_text(), re.MULTILINE):
        assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)


def test_the_manual_stays_short():
    assert len([page for page in MANUAL if page.name != "api-python.md"]) <= 15


def test_other_snippets_are_lines_of_the_examples():
    examples = [*ROOT.glob("examples/*.py"), *ROOT.glob("examples/cpp/*.cc")]
    known = {line.strip() for path in examples for line in path.read_text().splitlines()}
    quoted = snippets(ROOT / "docs/trainers.md", "python") + snippets(ROOT / "docs/guide.md", "cpp")
    assert len(quoted) > 5
    assert {line.strip() for snippet in quoted for line in snippet.splitlines()} <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, heading in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ]
