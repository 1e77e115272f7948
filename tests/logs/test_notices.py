"""What mlshim warns of is shown once, whatever the trainer has done to its logging."""

from support.logs import messages

CONFIGURATIONS = """
    import contextlib, io, logging, logging.config, sys
    from mlshim._core import notices

    def refuse(record):
        raise RuntimeError

    for number, configure in enumerate([
        lambda: None,
        lambda: logging.basicConfig(format="%(message)s"),
        lambda: logging.basicConfig(level="ERROR"),
        lambda: logging.basicConfig(filename="only.log"),
        lambda: logging.root.addHandler(logging.NullHandler()),
        lambda: (logging.basicConfig(), logging.root.handlers[0].setLevel("ERROR")),
        lambda: (logging.basicConfig(), logging.root.handlers[0].addFilter(logging.Filter("trainer"))),
        lambda: (logging.basicConfig(), logging.root.handlers[0].addFilter(refuse)),
        lambda: logging.disable(),
        lambda: logging.config.dictConfig({"version": 1}),
    ]):
        logging.root.handlers.clear()
        logging.root.setLevel("WARNING")
        logging.disable(0)
        configure()
        notices.warn(f"notice {number}")
    sys.stderr = None
    notices.warn("notice 10")
"""


def test_a_warning_is_shown_once_under_any_configuration(run_python, tmp_path):
    assert run_python(CONFIGURATIONS).stderr.splitlines() == [f"mlshim: notice {number}" for number in range(11)]
    assert "notice 3" in (tmp_path / "only.log").read_text()


def test_an_ignored_flag_and_an_unstored_file_are_named_at_any_level(run_job, cloud):
    source = """
        import logging, mlshim
        mlshim.setup_logging("CRITICAL")
        mlshim.parse_args()
        with mlshim.staged("gs://my-bucket/model", "w"):
            pass
    """
    told = run_job(source, "--epocs=3").stderr + "".join(messages(cloud))
    assert told.count("--epocs") == 1 and told.count("nothing was stored") == 1


def test_every_kind_of_notice_hides_secrets(run_python):
    done = run_python("""
        import logging
        from mlshim._core import notices
        for level in ("INFO", "ERROR"):
            logging.basicConfig(level=level, force=True)
            for tell in (notices.warn, notices.inform, notices.say):
                tell("at https://user:hunter2@example.com/\\n")
    """)
    assert done.stderr.count("@example.com") == 5 and "hunter2" not in done.stderr
