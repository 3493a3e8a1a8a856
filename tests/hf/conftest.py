import os

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not os.environ.get("BERTGPT_TEST_HUB"):
        pytest.skip("BERTGPT_TEST_HUB is not set")
