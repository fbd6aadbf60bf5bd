"""A pytest plugin that lets CI excuse a test only for want of hardware."""

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--forbid-skips",
        action="store_true",
        help="fail a test that is skipped, unless it needs hardware that this machine lacks",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "hardware(name, present): skipped unless it is present")


def missing_hardware(item):
    return [mark.args[0] for mark in item.iter_markers("hardware") if not mark.kwargs["present"]]


def pytest_itemcollected(item):
    for name in missing_hardware(item):
        item.add_marker(pytest.mark.skip(reason=f"this machine has no {name}"))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if missing_hardware(item) else _forbid_skip(report, item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip((yield), collector.config)


def _forbid_skip(report, config):
    if report.skipped and config.getoption("forbid_skips") and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"{reason}, and --forbid-skips is on"
    return report
