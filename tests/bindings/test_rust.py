import pytest
from bindings.programs import cargo

from tensorsmith.common.target import this_machine


def test_the_crate(samples, tmp_path):
    cargo(tmp_path, "fmt", "--check")
    cargo(tmp_path, "clippy", "--all-targets", "--", "--deny", "warnings")
    cargo(tmp_path, "test", TENSORSMITH_SAMPLES=str(samples))


@pytest.mark.slow
def test_the_crate_under_a_sanitizer(samples, tmp_path):
    target = this_machine().replace("-linux", "-unknown-linux")
    nightly = {"RUSTC_BOOTSTRAP": "1", "RUSTFLAGS": "-Zsanitizer=address"}
    cargo(
        tmp_path, "test", "--tests", "--target", target, TENSORSMITH_SAMPLES=str(samples), **nightly
    )
