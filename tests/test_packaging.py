"""What a user installs."""

from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

DEVELOPMENT_EXTRA = "dev"
RUST_MARKS = (b"/rustc/", b"rust_begin_unwind", b"RUST_BACKTRACE")


def needed_by(name, extras=("",)):
    """The installed distributions that `name` needs at run time, and itself."""
    found = {canonicalize_name(name)}
    for requirement in map(Requirement, distribution(name).requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            found |= needed_by(requirement.name, ("", *requirement.extras))
    return found


def run_time_packages():
    extras = distribution("clawtrio").metadata.get_all("Provides-Extra")
    return sorted(needed_by("clawtrio", ("", *(extra for extra in extras if extra != DEVELOPMENT_EXTRA))))


def is_rust_built(name):
    paths = [Path(file.locate()) for file in distribution(name).files]
    binaries = [data for path in paths if path.is_file() and b"\0" in (data := path.read_bytes())]
    return any(mark in binary for binary in binaries for mark in RUST_MARKS)


@pytest.mark.parametrize("name", run_time_packages())
def test_no_run_time_package_is_built_with_rust(name):
    assert not is_rust_built(name)


def test_the_check_knows_rust_when_it_sees_it():
    assert is_rust_built("ruff")


def test_the_lock_file_pins_every_run_time_package():
    lock = (Path(__file__).parents[1] / "requirements.lock").read_text()
    assert set(run_time_packages()) - {line.partition("==")[0] for line in lock.splitlines()} == {"clawtrio"}
