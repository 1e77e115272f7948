import logging

import pytest

from mlshim._core import notices


@pytest.fixture(autouse=True)
def _fresh_notices(monkeypatch):
    monkeypatch.setattr(notices, "_said", set())
    level = logging.root.level
    yield
    logging.root.setLevel(level)
