import copy
import importlib
import importlib.machinery
import importlib.util
import pickle
import sys
import textwrap

import pytest

from mlshim._install.table import Patch, Step, Table

LIBRARY = """
from os import getcwd

__version__ = "9.1"
loader_while_loading = type(__loader__)

def greet(name="you"):
    "Say hello."
    return f"hello {name}"

hail = greet

class Base:
    def method(self): return "method"
    @staticmethod
    def static(): return "static"
    @classmethod
    def of_class(cls): return cls.__name__

class Child(Base):
    pass
"""


def loud(original):
    return lambda *args, **options: original(*args, **options).upper()


def excited(original):
    return lambda *args, **options: original(*args, **options) + "!"


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """Write a module that can be imported. `lib` is there already."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, source):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    write("lib", LIBRARY)
    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def apply():
    tables = []

    def apply(*rows):
        tables.append(Table(rows))
        tables[-1].apply()
        return tables[-1]

    yield apply
    for table in reversed(tables):
        table.undo()


def test_a_loaded_module_is_patched_at_once_and_restored_exactly(apply):
    import lib

    before, finders = dict(vars(lib)), list(sys.meta_path)
    table = apply(Patch("lib", "greet", loud), Patch("lib", "greet", excited))
    assert lib.greet(name="x") == "HELLO X!"
    assert (lib.greet.__name__, lib.greet.__doc__) == ("greet", "Say hello.")
    table.undo()
    assert (vars(lib), sys.meta_path) == (before, finders)


def test_a_module_is_patched_when_it_is_imported_and_sees_its_real_loader(apply):
    apply(Patch("lib", "greet", loud))
    assert importlib.util.find_spec("lib").loader.get_source("lib") == LIBRARY
    assert "lib" not in sys.modules
    import lib

    assert lib.greet() == "HELLO YOU"
    real = importlib.machinery.SourceFileLoader
    assert lib.loader_while_loading is type(lib.__loader__) is type(lib.__spec__.loader) is real
    assert importlib.reload(lib).greet() == "HELLO YOU"


def test_undo_cancels_what_still_waits(apply):
    apply(Patch("lib", "greet", loud)).undo()
    assert importlib.import_module("lib").greet() == "hello you"


def test_a_missing_or_broken_module_fails_as_it_would_have(apply, write):
    write("broken", "raise KeyError('its own')")
    apply(Patch("absent", "x", loud), Patch("broken", "x", loud))
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("absent")
    with pytest.raises(KeyError, match="its own"):
        importlib.import_module("broken")


def test_another_hook_that_asks_every_finder_causes_no_loop(apply, monkeypatch):
    class Other:
        asking = False

        def find_spec(self, name, path, target=None):
            if self.asking:
                return None
            self.asking = True
            try:
                return importlib.util.find_spec(name)
            finally:
                self.asking = False

    monkeypatch.setattr(sys, "meta_path", [Other(), *sys.meta_path])
    table = apply(Patch("lib", "greet", excited))
    assert importlib.import_module("lib").greet() == "hello you!"
    table.undo()


def test_a_hook_that_does_not_fit_says_so_once_and_the_rest_go_on(apply, caplog):
    rows = [
        Patch("lib", "Gone.method", loud),
        Patch("lib", "hail", lambda original: 1 / 0),
        Patch("lib", "only_sometimes", loud, optional=True),
        Patch("lib", "greet", loud),
    ]
    table = apply(*rows)
    import lib

    table.undo()
    apply(*rows)
    assert (lib.greet(), lib.hail()) == ("HELLO YOU", "hello you")
    gone, raised = caplog.messages
    assert "lib.Gone.method" in gone and "lib 9.1" in gone and "ZeroDivisionError" in raised


@pytest.mark.parametrize("owner", ["Base", "Child"])
def test_every_kind_of_method_keeps_its_kind(apply, owner):
    import lib

    before = dict(vars(lib.Base)), dict(vars(lib.Child))
    table = apply(*(Patch("lib", f"{owner}.{name}", loud) for name in ("method", "static", "of_class")))
    child = lib.Child()
    assert (child.method(), child.static(), child.of_class(), lib.Child.of_class()) == (
        ("METHOD", "STATIC", "CHILD", "CHILD")
    )
    table.undo()
    assert (vars(lib.Base), vars(lib.Child)) == before


def test_someone_elses_later_patch_stays(apply):
    import lib

    table = apply(Patch("lib", "greet", loud))
    theirs = lib.greet = excited(lib.greet)
    table.undo()
    assert lib.greet is theirs and lib.greet().endswith("!")


def test_aliases_are_swept_and_put_back_even_those_made_later(apply, write):
    write("early", "from lib import greet as saved")
    write("late", "from lib import greet as saved")
    import early
    import lib

    original = lib.greet
    table = apply(Patch("lib", "greet", loud, sweep=True))
    import late

    assert early.saved is late.saved is lib.hail is lib.greet is not original
    table.undo()
    assert early.saved is late.saved is lib.hail is lib.greet is original


def test_the_sweep_does_not_load_a_lazy_module(apply, write):
    write("lazy", "raise SystemExit('loaded')")
    spec = importlib.util.find_spec("lazy")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    sys.modules["lazy"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    importlib.import_module("lib")
    apply(Patch("lib", "greet", loud, sweep=True)).undo()
    assert type(module).__name__ == "_LazyModule"


@pytest.mark.parametrize("sweep", [False, True])
def test_two_names_for_one_function_are_wrapped_once(apply, sweep):
    import lib

    apply(Patch("lib", "greet", excited, sweep=sweep), Patch("lib", "hail", excited, sweep=sweep))
    assert lib.greet is lib.hail and lib.hail() == "hello you!"


def test_a_replaced_builtin_pickles_copies_and_does_not_bind(apply):
    import lib

    plain = lib.getcwd()
    apply(Patch("lib", "getcwd", excited), Patch("lib", "greet", loud))

    class Holder:
        where = lib.getcwd

    assert Holder().where() == plain + "!"
    for function in (lib.getcwd, lib.greet):
        assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function


def test_steps_run_in_row_order_and_are_undone_newest_first(apply, caplog):
    seen = []

    def step(name):
        def start(module):
            seen.append((name, module.greet()))
            return lambda: seen.append((f"undo {name}", module.greet()))

        return Step("lib", start)

    table = apply(step("a"), Patch("lib", "greet", loud), step("b"), Step("lib", lambda _: lambda: 1 / 0))
    importlib.import_module("lib")
    table.undo()
    assert seen == [("a", "hello you"), ("b", "HELLO YOU"), ("undo b", "HELLO YOU"), ("undo a", "hello you")]
    assert "could not undo" in caplog.text
