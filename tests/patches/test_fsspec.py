"""`gs://` through fsspec: its own abstract suite, and what gcsfs users count on."""

import pickle
import sys
import types

import pytest

import mlshim

fsspec = pytest.importorskip("fsspec")
abstract = pytest.importorskip("fsspec.tests.abstract")


@pytest.fixture
def cloud(local_cloud):
    local_cloud.create_bucket("bucket")
    mlshim.install(flags=False)
    yield local_cloud
    mlshim.uninstall()


@pytest.fixture
def fs(cloud):
    return fsspec.filesystem("gs")


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, cloud):
        return fsspec.filesystem("gs")

    @pytest.fixture
    def fs_path(self):
        return "bucket"


@pytest.mark.slow
class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


@pytest.mark.slow
class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


@pytest.mark.slow
class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestOpenAndPipe(abstract.AbstractOpenTests, abstract.AbstractPipeTests, Fixtures):
    pass


def test_appends_add_up_without_gcsfs(cloud, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    for number in range(3):
        with fsspec.open("gcs://bucket/run#1/log.csv", "a") as file:
            file.write(f"{number}\n")
    assert cloud.get("gs://bucket/run#1/log.csv") == b"0\n1\n2\n"
    with pytest.raises(ImportError, match="'token' needs gcsfs"):
        fsspec.filesystem("gs", token="anon")


def test_it_shares_one_view_with_open(fs):
    with open("gs://bucket/a/x", "w") as file:
        file.write("abc")
        file.flush()
        assert fs.ls("gs://bucket/a") == ["bucket/a/x"] and fs.cat("bucket/a/x") == b"abc"
    fs.pipe({"bucket/a/b/y": b"12345"})
    assert fs.find("gs://bucket/") == ["bucket/a/b/y", "bucket/a/x"] and fs.du("bucket/a") == 8
    assert fs.cat_file("bucket/a/b/y", -3, -1) == b"34" and fs.modified("bucket/a/x") == fs.info("bucket/a/x")["mtime"]
    assert fs.cat(["bucket/a/x", "bucket/none"], on_error="omit") == {"bucket/a/x": b"abc"}
    with fs.open("bucket/a/b/y") as file:
        assert file.read(2) == b"12" and file.size == 5 and pickle.loads(pickle.dumps(file)).read() == b"345"
    fs.mv("bucket/a", "bucket/c", recursive=True)
    with pytest.raises(IsADirectoryError):
        fs.rm("bucket/c")
    fs.rm("bucket/c/*")
    assert fs.find("bucket") == ["bucket/c/b/y"]
    fs.rm("bucket/c/**", recursive=True)
    assert fs.find("bucket") == []
    with pytest.raises(FileNotFoundError):
        fs.rm("bucket/none")


def test_a_transaction_stores_at_its_end_or_never(fs, cloud):
    with fs.transaction:
        fs.pipe("bucket/model", b"good")
        assert cloud.list("gs://bucket/") == []
    with pytest.raises(ZeroDivisionError), fs.transaction:
        with fs.open("bucket/model", "w") as file:
            file.write("half")
        raise ZeroDivisionError
    assert cloud.get("gs://bucket/model") == fs.cat("bucket/model") == b"good"


def test_a_refusal_is_not_an_empty_folder(fs, cloud):
    cloud.deny("storage.objects.list")
    cloud.deny("storage.objects.get")
    for ask in (fs.exists, fs.isdir, fs.isfile, fs.find, lambda path: fs.glob(f"{path}/*")):
        with pytest.raises(PermissionError):
            ask("bucket/checkpoints")


def test_gcsfss_own_options_and_the_trainers_own_class_are_respected(cloud, monkeypatch):
    class Gcsfs:
        def __init__(self, **options):
            self.options = options

        def open(self, *args, **options):
            return args, options

    monkeypatch.setitem(sys.modules, "gcsfs", type(sys)("gcsfs"))
    sys.modules["gcsfs"].GCSFileSystem = Gcsfs
    assert fsspec.filesystem("gs", token="anon").options == {"token": "anon"}
    assert fsspec.filesystem("gs").open("b/x", "wb", content_type="a/b") == (("b/x", "wb"), {"content_type": "a/b"})
    monkeypatch.setitem(fsspec.config.conf, "gs", {"requester_pays": True})
    assert isinstance(fsspec.filesystem("gs"), Gcsfs)
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", Gcsfs)
    assert fsspec.get_filesystem_class("gs") is Gcsfs


def test_a_cache_can_tell_that_an_object_was_replaced(fs, cloud, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    cloud.put("gs://bucket/rows", b"old")
    old = fs.info("bucket/rows")
    assert old["ETag"] == fs.ls("bucket", detail=True)[0]["ETag"] and old.get("etag", "none") == "none"
    cloud.put("gs://bucket/rows", b"newer")
    assert fs.info("bucket/rows")["ETag"] != old["ETag"]
    gcsfs = types.SimpleNamespace(GCSFileSystem=lambda: types.SimpleNamespace(info=lambda name: {"md5Hash": name}))
    monkeypatch.setitem(sys.modules, "gcsfs", gcsfs)
    assert old.get("md5Hash") == "bucket/rows" and old.get("crc32c") is None
