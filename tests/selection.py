"""A pytest plugin that chooses among the cases of parametrized tests."""

import math
import zlib
from collections import defaultdict
from fnmatch import fnmatchcase

import pytest

from tests.helpers import ON_CARD


def pytest_addoption(parser):
    parser.addoption(
        "--one-in",
        type=int,
        default=1,
        metavar="N",
        help="run one in N of each test's cases, and at least one",
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "slow_cases(*patterns, but=()): marks as slow each case whose id matches a pattern,"
        " unless it also matches one in `but`",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """The marks must be there before `-m` reads them, and the sample is of what `-m` leaves."""
    for item in items:
        if _is_slow_case(item) and not ON_CARD:  # no other run has a card for the slow cases
            item.add_marker("slow")
    result = yield
    if (step := config.getoption("one_in")) > 1:
        kept = _sample(items, step)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    return result


def _is_slow_case(item):
    def matches(patterns):
        return any(fnmatchcase(item.callspec.id, pattern) for pattern in patterns)

    marks = item.iter_markers("slow_cases")
    return any(matches(mark.args) and not matches(mark.kwargs.get("but", ())) for mark in marks)


def _sample(items, step):
    """A checksum picks the same cases in every run, and does not favour each test's first."""
    cases = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        cases[item.nodeid.partition("[")[0]].append(item)
    return {item for own in cases.values() for item in own[: math.ceil(len(own) / step)]}
