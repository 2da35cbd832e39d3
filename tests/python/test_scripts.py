"""The long targets and the generated pages still match the source."""

import subprocess

import pytest

import api_reference
import disable_checks
from support.programs import ROOT


@pytest.mark.parametrize(("file", "condition", "tests"), disable_checks.CHECKS)
def test_each_check_to_disable_exists_and_has_tests(file, condition, tests):
    source = (ROOT / "src" / file).read_text()
    assert disable_checks.disabled(source, condition) != source
    for pattern in tests.split(":"):
        command = [disable_checks.BUILD / "tests/weightpulse_tests", "--gtest_list_tests"]
        assert "\n  " in subprocess.check_output([*command, f"--gtest_filter={pattern}"], text=True)


def test_the_api_reference_is_current():
    assert api_reference.PATH.read_text() == api_reference.page(), "run make format"
