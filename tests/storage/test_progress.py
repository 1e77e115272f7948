import io
import logging

import pytest

import mlshim


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def transfer(bucket, monkeypatch):
    def run(seconds_before_showing):
        monkeypatch.setattr("mlshim._storage.progress._QUIET_SECONDS", seconds_before_showing)
        monkeypatch.setattr("mlshim._storage.progress._JOB_EVERY", seconds_before_showing)
        with mlshim.open(f"{bucket}/f", "w+b") as f:
            f.write(bytes(9 * 2**20))
        with mlshim.open(f"{bucket}/f", "rb") as f:
            f.read()

    return run


def test_a_terminal_shows_long_transfers_and_is_left_clean(transfer, monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    transfer(600)
    assert terminal.getvalue() == ""
    transfer(0)
    shown = terminal.getvalue()
    assert "Uploading gs://" in shown and "Downloading gs://" in shown and "of 9 MiB" in shown
    assert shown.endswith("\r\x1b[K")


def test_only_a_job_logs_them(transfer, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "mlshim")
    transfer(0)
    assert "MiB" not in caplog.text
    monkeypatch.setenv("CLOUD_ML_JOB_ID", "1")
    transfer(0)
    assert "Uploading gs://" in caplog.text and "MiB/s" in caplog.text
