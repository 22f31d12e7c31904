import os
import signal

# The peers must not report home, and a test must not depend on the user's settings.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.pop("TENSORSMITH_THREADS", None)
# Tests run side by side, and the peers' threads would spin on cores that others need.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from emulation.backends import gpu_backend  # noqa: F401 (a fixture)
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # Examples are seeds, which do not shrink.
)
settings.load_profile("seeded")
# A background job ignores Ctrl-C, and so would every command that a test starts and interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI every tool is installed, so only missing hardware may skip a test."""
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    may_skip = item.get_closest_marker("hardware") or item.get_closest_marker("gpu")
    if skipped and os.environ.get("CI") and not may_skip:
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[-1]}"
    return report
