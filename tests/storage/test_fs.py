import errno
import glob
import os
import pathlib
import shutil
import stat
import time

import pytest

import mlshim
from mlshim import fs

TREE = ["a.txt", "b.csv", ".hidden", "d/a.txt", "d/e/f.txt", "d/e/g.csv", "d/.h/i.txt", "d2/x1", "d2/x[", "d.txt"]


def put(path, data=b"x"):
    with mlshim.open(path, "wb") as f:
        f.write(data)


def get(path):
    with mlshim.open(path, "rb") as f:
        return f.read()


def plant(top):
    for name in TREE:
        if not str(top).startswith("gs:"):
            os.makedirs(os.path.dirname(f"{top}/{name}"), exist_ok=True)
        put(f"{top}/{name}", name.encode())
    fs.makedirs(f"{top}/empty")
    return str(top)


def contents(top):
    found = {}
    for folder, _, files in fs.walk(top):
        found[folder.removeprefix(str(top)) + "/"] = None
        found.update({f"{folder}/{name}".removeprefix(str(top)): get(f"{folder}/{name}") for name in files})
    return found


def error_of(call, *args):
    with pytest.raises(OSError) as caught:
        call(*args)
    return type(caught.value), caught.value.errno


@pytest.fixture
def trees(root, tmp_path):
    return plant(root), plant(tmp_path / "local")


def test_questions_get_a_local_disks_answers(trees):
    for name in ("a.txt", "d", "d/", "d/e", "empty", "nothing", "a.txt/", "a.txt/x", "d/e/f"):
        remote, local = ([ask(f"{top}/{name}") for ask in (fs.exists, fs.isfile, fs.isdir)] for top in trees)
        assert remote == local, name
    for name in ("", "d", "d/e/", "empty"):
        assert fs.listdir(f"{trees[0]}/{name}") == sorted(os.listdir(f"{trees[1]}/{name}"))
    assert contents(trees[0]) == contents(trees[1])


def test_mistakes_get_a_local_disks_errors(trees):
    cases = [
        (fs.stat, "nothing"),
        (fs.stat, "a.txt/x"),
        (fs.listdir, "nothing"),
        (fs.listdir, "a.txt"),
        (fs.remove, "nothing"),
        (fs.remove, "d"),
        (fs.rmtree, "nothing"),
        (fs.rmtree, "a.txt"),
        (fs.makedirs, "d"),
        (fs.makedirs, "a.txt"),
        (fs.makedirs, "a.txt/x"),
        (fs.rename, "nothing", "new"),
        (fs.rename, "a.txt", "d"),
        (fs.rename, "d", "a.txt"),
        (fs.rename, "d", "d2"),
        (fs.rename, "d", "d/e/inside"),
        (fs.copy, "nothing", "new"),
        (fs.copy, "d", "new"),
        (fs.copy, "a.txt", "a.txt"),
        (fs.copytree, "d", "d2"),
        (fs.copytree, "nothing", "new"),
    ]
    for call, *names in cases:
        remote, local = (error_of(call, *(f"{top}/{name}" for name in names)) for top in trees)
        assert remote == local, (call.__name__, names)
    assert contents(trees[0]) == contents(trees[1])


def test_changes_leave_a_local_disks_tree(trees):
    for top in trees:
        fs.makedirs(f"{top}/d", exist_ok=True)
        fs.makedirs(f"{top}/new/deep")
        assert fs.copy(f"{top}/a.txt", f"{top}/d2") == f"{top}/d2/a.txt"
        fs.copy(f"{top}/b.csv", f"{top}/d.txt")
        fs.copytree(f"{top}/new", f"{top}/d2", dirs_exist_ok=True)
        fs.rename(f"{top}/b.csv", f"{top}/a.txt")
        fs.rename(f"{top}/a.txt", f"{top}/a.txt")
        fs.copytree(f"{top}/d", f"{top}/copy")
        fs.rename(f"{top}/d", f"{top}/empty")
        fs.rmtree(f"{top}/copy/e")
        fs.remove(f"{top}/.hidden")
    assert contents(trees[0]) == contents(trees[1])


def test_glob_matches_the_standard_librarys(trees):
    patterns = "* *.txt .* */ */*.txt d*/a.txt d/e/?.* d2/x[0-9] d2/x[[] ** **/ **/*.txt d/** d/**/f.txt **/e/* */**"
    for pattern in (*patterns.split(), "a.txt", "d/", "none", "none/*", "d/.h/*", "**/e", "*/e/", "a.txt/*"):
        expected = {path.removeprefix(trees[1]) for path in glob.glob(f"{trees[1]}/{pattern}", recursive=True)}
        expected = {path for path in expected if os.path.exists(trees[1] + path)}  # Before 3.12 it lists "a.txt/".
        assert [path.removeprefix(trees[0]) for path in fs.glob(f"{trees[0]}/{pattern}")] == sorted(expected), pattern


def test_walk_can_be_pruned_and_reversed(root):
    plant(root)
    seen = []
    for folder, folders, _ in fs.walk(root):
        seen.append(folder.removeprefix(root))
        folders[:] = [name for name in folders if name != "d"]
    assert seen == ["", "/d2", "/empty"]
    assert [folder for folder, _, _ in fs.walk(f"{root}/d", topdown=False)][-1] == f"{root}/d"
    assert list(fs.walk(f"{root}/nothing")) == []


def test_stat_gives_type_size_and_time(root):
    put(f"{root}/f", b"12345")
    details = fs.stat(f"{root}/f")
    assert stat.S_ISREG(details.st_mode) and details.st_size == 5 and abs(details.st_mtime - time.time()) < 600
    assert stat.S_ISDIR(fs.stat(root).st_mode) and fs.stat(root).st_ino != details.st_ino


def test_trees_travel_between_disk_and_bucket(root, tmp_path):
    expected = contents(plant(tmp_path / "a"))
    fs.copytree(tmp_path / "a", f"{root}/up")
    fs.rename(f"{root}/up", tmp_path / "b")
    fs.rename(tmp_path / "b", f"{root}/again")
    assert contents(f"{root}/again") == expected
    assert not fs.exists(f"{root}/up") and not (tmp_path / "b").exists()
    assert get(fs.copy(f"{root}/again/a.txt", tmp_path)) == b"a.txt"


def test_odd_names_stay_literal(root):
    names = sorted(["a b", "a#b", "a?b=c", "100%", "a%20b", "a+b&c", "é☃", "a;b", "'q\""])
    for name in names:
        put(f"{root}/{name}/{name}", name.encode())
    assert fs.listdir(root) == names
    assert [get(f"{root}/{name}/{name}").decode() for name in names] == names


def test_bytes_and_pathlib_paths(root):
    put(pathlib.Path(root) / "é")
    assert get(f"{root}/é".encode()) == b"x"
    assert fs.listdir(root.encode()) == ["é".encode()]
    assert fs.glob(pathlib.Path(root) / "*") == [f"{root}/é"]


def test_read_many_keeps_order_and_raises_at_the_bad_file(root, tmp_path):
    paths = [*(f"{root}/{n}" for n in range(5)), tmp_path / "local"]
    for n, path in enumerate(paths):
        put(path, bytes([n]) * (5_000_000 if n == 2 else n))
    results = mlshim.read_many([*paths, f"{root}/missing", paths[0]])
    assert [next(results) for _ in paths] == [(path, get(path)) for path in paths]
    with pytest.raises(FileNotFoundError, match="missing"):
        next(results)
    with pytest.raises(TypeError, match="many paths"):
        mlshim.read_many(paths[0])


@pytest.mark.parametrize("backend", ["gcs", pytest.param("gfile", marks=pytest.mark.tensorflow)])
def test_listings_cross_short_and_empty_pages(backend, bucket, local_cloud, monkeypatch):
    monkeypatch.setenv("MLSHIM_BACKEND", backend)
    local_cloud.page_size, local_cloud.empty_pages = 2, True
    for n in range(7):
        local_cloud.put(f"{bucket}/d/{n}/f", b"")
    assert fs.listdir(f"{bucket}/d") == list("0123456")
    assert len(fs.glob(f"{bucket}/d/**/f")) == 7
    assert fs.isdir(f"{bucket}/d/6")


def test_glob_lists_only_its_fixed_prefix(bucket, local_cloud):
    local_cloud.page_size = 3
    for name in ("data/train-1", "data/train-2", *(f"data/other-{n}" for n in range(30))):
        local_cloud.put(f"{bucket}/{name}", b"")
    assert fs.glob(f"{bucket}/data/train-*") == [f"{bucket}/data/train-1", f"{bucket}/data/train-2"]
    assert [request.op for request in local_cloud.requests if request.op != "token"] == ["list"]


def test_an_object_name_cannot_climb_out_of_a_download(bucket, local_cloud, tmp_path):
    local_cloud.put(f"{bucket}/d/../../escaped", b"x")
    assert error_of(fs.copytree, f"{bucket}/d", tmp_path / "a" / "b") == (OSError, errno.EINVAL)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(os.name != "posix", reason="needs modes and pipes")
def test_a_download_keeps_its_targets_mode_and_kind(bucket, tmp_path):
    put(f"{bucket}/f", b"data")
    (tmp_path / "private").touch(0o600)
    assert stat.S_IMODE(os.stat(fs.copy(f"{bucket}/f", tmp_path / "private")).st_mode) == 0o600
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        fs.copy(f"{bucket}/f", tmp_path / "pipe")
        assert pipe.read() == b"data"


def test_a_doubled_slash_is_folded_unless_that_very_name_exists(bucket, local_cloud):
    local_cloud.put(f"{bucket}/model//old.txt", b"literal")
    put(f"{bucket}/model//notes.txt")
    mlshim.np_save(f"{bucket}//model///w", [1])
    fs.rename(f"{bucket}/model//w.npy", f"{bucket}/model//v.npy")
    assert local_cloud.list(bucket) == [f"{bucket}/model/{name}" for name in ("/old.txt", "notes.txt", "v.npy")]
    assert (get(f"{bucket}/model//old.txt"), get(f"{bucket}/model//notes.txt")) == (b"literal", b"x")
    assert fs.glob(f"{bucket}/model//*.txt") == [f"{bucket}/model//notes.txt", f"{bucket}/model//old.txt"]


def test_copy_refuses_the_same_file_in_another_spelling(bucket):
    put(f"{bucket}/a")
    with pytest.raises(shutil.SameFileError):
        fs.copy(f"{bucket}/a", pathlib.Path(bucket))


@pytest.mark.tensorflow
def test_tensorflows_other_schemes_go_to_gfile(tmp_path):
    put("ram://t/d/f", b"in memory")
    assert get("ram://t/d/f") == b"in memory"
    assert get(fs.copy("ram://t/d/f", tmp_path)) == b"in memory"
    fs.makedirs("ram://u/d")
    put("ram://u/d/f")
    assert fs.listdir("ram://u/d") == ["f"] and fs.isdir("ram://u/d")
    with pytest.raises(OSError, match="no nope:// file system"):
        get("nope://x")
