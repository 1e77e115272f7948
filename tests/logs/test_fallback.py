"""When Cloud Logging refuses, is dead, or cannot be kept up with, training goes on and the records go elsewhere."""

import re
import time

import pytest
from support.logs import (
    CREATE,
    JOB_DIR,
    closed_port,
    each_once,
    messages,
    numbered,
    printed,
    saved,
    saved_messages,
    wait_for,
)

from mlshim._logs import saved as _saved
from mlshim._logs.journal import Journal


def shown(stdout):
    whole = stdout[: stdout.rfind("\n") + 1]
    return [line["message"] for line in printed(whole)]


def test_a_refused_job_logs_to_stdout_and_the_job_dir_until_the_role_is_granted(start_job, cloud, scratch):
    cloud.deny(CREATE)
    job = start_job("""
        import logging, mlshim
        mlshim.setup_logging()
        for start in (0, 100, 200):
            for number in range(start, start + 100):
                logging.warning("record %d", number)
            input()
    """)
    for count in (100, 200):
        wait_for(lambda count=count: numbered(saved_messages(cloud)) == each_once(count))
        assert numbered(shown(job.stdout)) == each_once(count)
        if count == 100:
            job.proceed()
    assert "roles/logging.logWriter" in shown(job.stdout)[0]
    assert job.stderr.count("roles/logging.logWriter") == 1
    assert printed(job.stdout)[1]["severity"] == "WARNING"

    cloud.allow(CREATE)
    wait_for(lambda: any("resumed" in message for message in messages(cloud)))
    job.proceed()
    job.proceed()
    assert job.finish() == 0
    assert numbered(messages(cloud)) == each_once(300)
    assert numbered(shown(job.stdout)) == each_once(200)
    assert list(scratch.iterdir()) == []

    read = [entry for url in cloud.list(f"{JOB_DIR}/mlshim/") for entry in _saved.read(url)]
    assert numbered(entry["message"] for entry in read) == each_once(200)
    assert {(entry["version"], entry["task"]) for entry in read} == {(1, "workerpool0-0")}


@pytest.mark.parametrize("count", [2_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_role_lost_in_mid_job_costs_no_record_of_any_worker(start_job, cloud, scratch, count):
    job = start_job(f"""
        import logging, multiprocessing, mlshim
        mlshim.setup_logging()
        logging.info("before")
        input()
        def work(number):
            logging.info("record %d", number)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, range({count}))
    """)
    wait_for(lambda: "before" in messages(cloud))
    cloud.deny(CREATE)
    job.proceed()
    assert job.finish() == 0
    assert numbered(shown(job.stdout)) == numbered(saved_messages(cloud)) == each_once(count)
    assert "before" not in shown(job.stdout)
    assert f"{count} log records did not reach Cloud Logging; they went to stdout and {JOB_DIR}/mlshim/" in job.stderr
    assert list(scratch.iterdir()) == []


def test_a_dead_service_holds_up_neither_a_log_call_nor_the_exit(start_job, cloud):
    """The three run side by side, since each spends its time waiting."""
    source = """
        import logging, time, mlshim
        mlshim.setup_logging()
        logging.getLogger("other").addHandler(mlshim.StackdriverHandler(name="other"))
        for number in range(500):
            logging.info("record %d", number)
        logging.getLogger("other").info("second handler")
        print("ended", time.time(), flush=True)
    """
    cloud.inject("stall", op="log", times=None)
    jobs = {
        "silent": start_job(source),
        "refusing": start_job(source, {"MLSHIM_LOGGING_ENDPOINT": closed_port()}),
        "storage too": start_job(source, {"STORAGE_EMULATOR_HOST": closed_port()}),
    }
    for name, job in jobs.items():
        assert job.finish() == 0
        ended = float(re.search(r"ended (\S+)", job.stdout)[1])
        assert time.time() - ended < 15 + 10, name  # With room for a busy machine; the benchmark has the figure.
        assert numbered(shown(job.stdout)) == each_once(500), name
        assert "second handler" in shown(job.stdout) and "no network path" in job.stderr
    assert "cannot be written" in jobs["storage too"].stderr
    assert set(numbered(saved_messages(cloud)).values()) == {2}


@pytest.mark.slow
def test_a_slow_job_dir_does_not_keep_the_exit_from_a_service_that_comes_back(start_job, cloud):
    cloud.inject(503, op="log", times=None)
    job = start_job("""
        import logging, mlshim
        mlshim.setup_logging()
        logging.info("before")
        input()
        for number in range(3000):
            logging.info("record %d %s", number, "x" * 10_000)
        print("written", flush=True)
        input()
    """)
    wait_for(lambda: "before" in saved_messages(cloud))
    cloud.inject(lambda: time.sleep(3), op="write", times=None)
    job.proceed()
    wait_for(lambda: "written" in job.stdout)
    cloud.clear_faults()
    cloud.inject(503, op="log", times=5)
    cloud.inject(lambda: time.sleep(3), op="write", times=None)
    job.proceed()
    assert job.finish() == 0
    assert numbered(messages(cloud)) == each_once(3000), job.stderr


@pytest.mark.slow
def test_a_backlog_that_takes_long_to_save_does_not_make_the_job_dir_look_dead(start_job, cloud):
    cloud.deny(CREATE)
    job = start_job("""
        import logging, mlshim
        from mlshim._logs import fallback
        fallback._CHUNK_BYTES = 2**17
        mlshim.setup_logging()
        for number in range(100):
            logging.info("record %d %s", number, "x" * 10_000)
        input()
    """)
    cloud.inject(lambda: time.sleep(1), op="write", times=None)
    wait_for(lambda: len(numbered(saved_messages(cloud))) == 100)
    assert "cannot save" not in job.stderr


def test_a_request_that_hangs_does_not_hold_up_the_fallback(start_job, cloud):
    cloud.inject(403, op="log", times=2)  # For the self-test and the first batch.
    stall = cloud.inject("stall", op="log", times=None)
    job = start_job("""
        import logging, mlshim
        from mlshim._logs import shipper
        shipper._REQUEST_SECONDS = 600
        mlshim.setup_logging()
        logging.info("record 0")
        input()
        logging.info("record 1")
        input()
    """)
    wait_for(lambda: stall.hits and "record 0" in saved_messages(cloud))
    job.proceed()
    wait_for(lambda: "record 1" in shown(job.stdout) and "record 1" in saved_messages(cloud))


@pytest.mark.slow
def test_a_slow_import_is_not_counted_as_part_of_an_outage(run_job, cloud):
    source = """
        import logging, sys, time, mlshim

        class Slow:
            def find_spec(self, name, *_):
                if name == "google.cloud.logging_v2":
                    time.sleep(8)

        sys.meta_path.insert(0, Slow())
        mlshim.setup_logging()
        logging.info("record 0")
    """
    cloud.inject(429, op="log", times=2)
    done = run_job(source)
    assert (numbered(messages(cloud)), done.stdout, done.stderr) == (each_once(1), "", "")


def test_a_full_disk_does_not_stop_training_and_the_loss_is_counted(run_job, cloud):
    source = """
        import logging, resource, mlshim
        mlshim.setup_logging()
        logging.info("record 0")
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, most))
        for number in range(1, 100):
            logging.info("record %d", number)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        import time; time.sleep(0.3)  # The journal is tried again after a quarter of a second.
        logging.info("record 100")
    """
    done = run_job(source)
    assert sorted(numbered(messages(cloud))) == [0, 100]
    assert sorted(numbered(shown(done.stdout))) == list(range(1, 100))
    assert "dropped 99 log records" in done.stderr
    assert any("dropped 99 log records" in message for message in messages(cloud))


def test_the_journal_stays_under_its_cap_and_says_what_it_dropped(start_job, cloud, scratch):
    cloud.deny(CREATE)
    job = start_job("""
        import logging, mlshim
        from mlshim._logs import journal
        journal.MOST_BYTES, journal.SEGMENT_BYTES = 2**20, 2**17
        mlshim.setup_logging()
        for number in range(3000):
            logging.info("record %d %s", number, "x" * 1000)
        print("written", flush=True)
        input()
    """)
    wait_for(lambda: "written" in job.stdout)
    (folder,) = scratch.glob("*/log-*")
    assert 0 < Journal(None, "", str(folder)).size() <= 2**20
    # The newest may be printed first, by the call that found the journal full.
    wait_for(lambda: "dropped the oldest" in job.stderr and len(set(re.findall(r"record \d+ ", job.stdout))) == 3000)
    cloud.allow(CREATE)
    job.proceed()
    assert job.finish() == 0
    dropped = sum(map(int, re.findall(r"dropped (?:the oldest )?(\d+) log records", job.stderr)))
    missing = 3000 - len(numbered(messages(cloud)))
    assert 0 < missing <= dropped <= missing + 2  # mlshim's own notices are records too.
    assert numbered(shown(job.stdout)) == each_once(3000)


def test_an_entry_that_the_service_rejects_is_set_aside_and_its_neighbours_arrive_once(run_job, cloud):
    done = run_job("""
        import logging, mlshim
        mlshim.setup_logging()
        logging.info("record 0")
        record = logging.makeLogRecord({"msg": "from next week", "levelno": 20})
        record.created += 7 * 86400
        logging.getLogger().handle(record)
        logging.info("record 1")
    """)
    assert messages(cloud) == ["record 0", "record 1"] and len(cloud.log_entries) == 3
    for texts in (shown(done.stdout), saved_messages(cloud)):
        assert "rejected the next 1 log records" in texts[0] and texts[1:] == ["from next week"]


@pytest.mark.slow
def test_an_account_that_may_only_create_objects_still_gets_its_logs_saved(start_job, cloud):
    cloud.deny(CREATE, "storage.objects.delete", "storage.objects.get", "storage.objects.list")
    job = start_job("""
        import logging, mlshim
        mlshim.setup_logging()
        logging.info("record 0")
        input()
        logging.info("record 1")
    """)
    wait_for(lambda: "record 0" in saved_messages(cloud))
    job.proceed()
    assert job.finish() == 0
    assert numbered(saved_messages(cloud)) == each_once(2)
    assert all(entry["version"] == 1 for entry in saved(cloud))


@pytest.mark.slow
def test_a_bad_endpoint_setting_is_named_and_the_job_goes_on(run_job, cloud):
    source = "import logging, mlshim; mlshim.setup_logging(); logging.info('record 0')"
    done = run_job(source, env={"MLSHIM_LOGGING_ENDPOINT": "not a host"})
    assert "MLSHIM_LOGGING_ENDPOINT is not an address" in done.stderr
    assert "record 0" in shown(done.stdout) and not cloud.log_entries


def test_a_crash_on_a_slow_link_without_the_role_saves_every_record(run_job, cloud):
    cloud.deny(CREATE)
    cloud.inject(lambda: time.sleep(0.4), op="write", times=None)
    source = """
        import logging, mlshim
        from mlshim._logs import delivery, fallback
        delivery._PATIENCE_SECONDS, fallback._CHUNK_BYTES = 1, 2**16
        mlshim.setup_logging()
        for number in range(100):
            logging.info("record %d %s", number, "x" * 10_000)
        raise RuntimeError
    """
    assert "too slow" not in run_job(source, status=1).stderr
    assert numbered(saved_messages(cloud)) == each_once(100)
