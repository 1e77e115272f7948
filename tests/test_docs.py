"""The manual's examples run, and its links lead somewhere.

Each `python` block runs in a fresh process and an empty folder, with a local cloud that holds an empty `my-bucket`.
`<!-- fragment -->` on the line before a block marks one that cannot run alone; it must still be valid Python.
"""

import ast
import importlib.util
import re
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
FENCE = re.compile(r"^(?P<fence> *`{3,})(?P<language>\w*).*\n(?P<body>(?s:.*?))^(?P=fence)$", re.MULTILINE)
LINK = re.compile(r"""\]\(<?([^)\s>]+)|^\[[^]]+\]: +(\S+)|\b(?:src|srcset|href)="([^"]+)""", re.MULTILINE)
# Only these may be absent. Skipping on any unknown name would let a mistyped import pass.
OPTIONAL = {"PIL", "absl", "click", "cv2", "h5py", "joblib", "keras", "numpy", "pandas", "tensorflow", "torch"}


class Block(NamedTuple):
    place: str
    source: str
    is_fragment: bool


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for found in FENCE.finditer(text):
        if found["language"] == "python":
            before = text[: found.start()].splitlines()
            is_fragment = bool(before) and before[-1].strip() == "<!-- fragment -->"
            yield Block(f"{name_of(page)}:{len(before) + 1}", textwrap.dedent(found["body"]), is_fragment)


def imports_of(block):
    return set(re.findall(r"^\s*(?:from|import) (\w+)", block.source, re.MULTILINE))


def case(block):
    heavy = not block.is_fragment and imports_of(block) & {"tensorflow", "keras"}
    return pytest.param(block, id=block.place, marks=[pytest.mark.tensorflow, pytest.mark.slow] if heavy else [])


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def test_no_python_block_is_overlooked():
    opened = sum(len(re.findall(r"(?i)``` *py", page.read_text(encoding="utf-8"))) for page in PAGES)
    assert len(BLOCKS) == opened > 0


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.is_fragment], ids=lambda block: block.place)
def test_a_fragment_is_valid_python(block):
    assert ast.parse(block.source, block.place).body


@pytest.mark.parametrize("block", [case(block) for block in BLOCKS if not block.is_fragment])
def test_an_example_runs(block, local_cloud, tmp_path):
    for name in imports_of(block) & OPTIONAL:
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
    local_cloud.create_bucket("my-bucket")
    script, folder = tmp_path / "example.py", tmp_path / "empty"
    script.write_text(block.source, encoding="utf-8")
    folder.mkdir()
    runner = ["-m", "pytest", "-q"] if re.search(r"^def test_", block.source, re.MULTILINE) else []
    done = subprocess.run([sys.executable, *runner, script], cwd=folder, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not (folder / "gs:").exists(), "it took a gs:// path for a local one"


def prose_of(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them from headings, numbering those that repeat."""
    seen = Counter()
    for heading in re.findall(r"^#{1,6} +(.+?) *$", prose_of(page), re.MULTILINE):
        slug = re.sub(r"[^\w -]", "", re.sub(r"\]\([^)]*\)", "", heading).lower()).replace(" ", "-")
        yield f"{slug}-{seen[slug]}" if seen[slug] else slug
        seen[slug] += 1


def broken_links(page):
    for groups in LINK.findall(re.sub(r"`[^`]*`", "", prose_of(page))):
        link = urlsplit("".join(groups))
        if link.scheme or link.netloc:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (
            link.fragment and target.suffix == ".md" and link.fragment not in anchors_of(target)
        ):
            yield link.geturl()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_would_be_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# `run(a, b)`: it's here\n\n## Twice\n\n## Twice\n\n```\n# comment\n```\n")
    good = ["other.md#runa-b-its-here", "other.md#twice-1", "#top", "https://example.com/absent"]
    bad = ["absent.md", "other.md#comment", "other.md#twice-2", "#twice"]
    (tmp_path / "page.md").write_text("# Top\n`f[0](x)` " + " ".join(f"[`a`]({link})" for link in good + bad))
    assert list(broken_links(tmp_path / "page.md")) == bad


def test_troubleshooting_quotes_mlshims_messages_as_the_source_has_them():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.glob("mlshim/**/*.py")]
    source = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    section = prose_of(ROOT / "docs/troubleshooting.md").partition("## mlshim's messages")[2]
    quotes = re.findall(r"`([^`]+)`", "\n".join(re.findall(r"^\| ([^|]+)", section, re.MULTILINE)))
    assert quotes and [part for quote in quotes for part in quote.split("…") if part.strip() not in source] == []
