"""Plain argparse is the oracle. The cases are seeded, and need only the standard library."""

import argparse
import contextlib
import random

import pytest

import mlshim

FLAGS = {
    "--epochs -e": {"type": int},
    "--learning-rate --lr": {"type": float},
    "--learning_decay": {},
    "--name -n": {},
    "--verbose -v": {"action": "store_true"},
    "--no-cache": {"action": "store_false"},
    "--quiet -q": {"action": "count"},
    "--aug": {"action": argparse.BooleanOptionalAction},
    "--tags -t": {"nargs": "*"},
    "--sizes": {"nargs": "+", "type": int},
    "--pair": {"nargs": 2},
    "--resume -r": {"nargs": "?", "const": "last"},
    "--add": {"action": "append"},
    "--mode": {"choices": ["a", "1.0"]},
    "-long": {},
    "-1": {"action": "store_true"},
    "--run": {"nargs": argparse.REMAINDER},
}
VALUES = ["a", "b c", "3", "1", "-2", "-0.5", "1.0", "1e3", "", "-", "x=y", "é", "train", "gs://b/x", "-z z"]
# Words that a repair would act on, if the parser refused the line.
VALUES += ["true", "False", "--epochs 7", "--note=a b", "-1e-3"]
UNDECLARED = ["--job-dir", "--job_dir", "--verbosity=INFO", "--learning_rate", "--no_cache", "--unknown", "-x"]


class Refused(Exception):
    pass


class Quiet(argparse.ArgumentParser):
    def error(self, message):
        raise Refused(message)


class Tolerant(Quiet, mlshim.ArgumentParser):
    pass


def declare(rng, parser, prefix, counts=(None, None, "?", "*", "+", 2, argparse.REMAINDER)):
    chosen = rng.sample(sorted(FLAGS), rng.randint(0, 6))
    for names in chosen:
        parser.add_argument(*names.split(), dest=prefix + names.split()[0].strip("-"), **FLAGS[names])
    for number in range(rng.choice([0, 0, 1, 1, 2])):
        nargs = rng.choice(counts)
        parser.add_argument(f"{prefix}p{number}", nargs=nargs, type=rng.choice([None, None, int]))
    return [name for names in chosen for name in names.split()]


def words_for(rng, names):
    words = []
    for _ in range(rng.randint(0, 4)):
        if not names or rng.random() < 0.3:
            words.append(rng.choice([*VALUES, *UNDECLARED, "--"]))
            continue
        name, value = rng.choice(names), rng.choice(VALUES)
        if rng.random() < 0.2:
            name = name[: rng.randint(min(3, len(name)), len(name))]
        cluster = name + rng.choice(names)[-1] if len(name) == 2 else name
        forms = [
            [name],
            [name, value],
            [name, value],
            [f"{name}={value}"],
            [name, value, rng.choice(VALUES)],
        ]
        words += rng.choice([*forms, [cluster], [cluster, value], [name + value] if len(name) == 2 else [name]])
    return words


def case(rng):
    parser = Quiet(allow_abbrev=rng.random() < 0.8)
    if rng.random() < 0.7:
        return parser, words_for(rng, declare(rng, parser, "main_"))
    words = words_for(rng, declare(rng, parser, "main_", counts=(None, "?", "+", 2)))
    names = declare(rng, parser.add_subparsers(dest="command").add_parser("train"), "train_")
    return parser, [*words, "train", *words_for(rng, names)]


def accepted_cases(seed, count, method="parse_args"):
    rng = random.Random(seed)
    while count:
        parser, words = case(rng)
        try:
            expected = getattr(parser, method)(words)
        except (Refused, TypeError):  # Intermixed parsing takes no remainder and no subcommand.
            continue
        count -= 1
        yield rng, parser, words, expected


@pytest.mark.parametrize("seed", range(2))
def test_what_argparse_parses_comes_out_the_same(seed, caplog):
    for _, parser, words, expected in accepted_cases(seed, 600):
        assert repr(mlshim.parse_args(parser, words, strict=True)) == repr(expected), (parser.format_usage(), words)
    assert not caplog.messages


@pytest.mark.parametrize("method", ["parse_known_args", "parse_intermixed_args", "parse_known_intermixed_args"])
def test_so_it_does_through_each_method_leftovers_included(method):
    for _, parser, words, expected in accepted_cases(4, 250, method):
        parser.__class__ = Tolerant
        assert repr(getattr(parser, method)(words)) == repr(expected), (parser.format_usage(), words)


def test_what_the_service_adds_changes_nothing_else():
    for rng, parser, words, expected in accepted_cases(3, 600):
        if any("job" in word for word in words):
            continue
        added = rng.choice([["--job-dir", "gs://b/j"], ["--job_dir=gs://b/j"]])
        for line in [added + words] + [words + added] * ("--" not in words):
            args = mlshim.parse_args(parser, line)
            with contextlib.suppress(Refused):
                assert repr(args) == repr(parser.parse_args(line)), (parser.format_usage(), line)
                continue  # A remainder has it, to pass on.
            assert (repr(args), args.job_dir) == (repr(expected), "gs://b/j"), (parser.format_usage(), line)
