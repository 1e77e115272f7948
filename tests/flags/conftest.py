import logging

import pytest


@pytest.fixture(autouse=True)
def _restore_log_level():
    level = logging.root.level
    yield
    logging.root.setLevel(level)
