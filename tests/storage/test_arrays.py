"""NumPy on a local folder is the oracle."""

import io
import pickle
import zipfile

import numpy as np
import pytest

import mlshim

ARRAYS = {
    "scalar": np.array(3.5),
    "empty": np.zeros((0, 3)),
    "bool": np.array([True, False]),
    "big_endian": np.arange(6, dtype=">i4"),
    "fortran": np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
    "strided": np.arange(20)[::3],
    "text": np.array(["é", "snow ☃"]),
    "no_width": np.zeros(3, "V0"),
    "dates": np.array(["2020-01-01"], "M8[D]"),
    "records": np.array([(1, (2.0, 3.0))], [("a", "i2"), ("b", "f4", 2)]),
    "utf8_fields": np.array([(1,)], [("☃", "i2")]),
    "large": np.arange(2_500_000),
}


def get(path):
    with mlshim.open(path, "rb") as f:
        return f.read()


def put(path, data):
    with mlshim.open(path, "wb") as f:
        f.write(data)


def traits(a):
    return type(a), a.dtype, a.shape, a.flags.f_contiguous, a.flags.writeable, a.flags.aligned, a.tobytes()


def lying_npy(count):
    np.lib.format.write_array_header_1_0(
        out := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (count,)}
    )
    return out.getvalue() + bytes(16)


@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_every_dtype_and_layout_gives_numpys_bytes_and_array(root, tmp_path):
    for name, array in ARRAYS.items():
        mlshim.np_save(f"{root}/{name}", array)
        np.save(tmp_path / name, array)
        assert get(f"{root}/{name}.npy") == (tmp_path / f"{name}.npy").read_bytes(), name
        assert traits(mlshim.np_load(f"{root}/{name}.npy")) == traits(np.load(tmp_path / f"{name}.npy")), name


def test_suffixes_are_added_as_numpy_adds_them(root, tmp_path):
    for top in (root, tmp_path):
        for name in ("a", "b.npy", "c.npz"):
            mlshim.np_save(f"{top}/{name}", [1])
            mlshim.np_savez(f"{top}/z{name}", [1])
    assert mlshim.fs.listdir(root) == mlshim.fs.listdir(tmp_path)


def test_pickles_need_permission_and_a_refused_save_changes_nothing(root):
    objects = np.array([{"a": 1}], object)
    mlshim.np_save(f"{root}/o", objects)
    put(f"{root}/p", pickle.dumps([1]))
    with pytest.raises(ValueError, match="allow_pickle"):
        mlshim.np_save(f"{root}/o", objects, allow_pickle=False)
    for name, expected in (("o.npy", [{"a": 1}]), ("p", [1])):
        with pytest.raises(ValueError, match="allow_pickle"):
            mlshim.np_load(f"{root}/{name}")
        assert list(mlshim.np_load(f"{root}/{name}", allow_pickle=True)) == expected


@pytest.mark.parametrize("save", ["np_savez", "np_savez_compressed"])
def test_archives(root, save):
    getattr(mlshim, save)(f"{root}/z", np.arange(3), named=np.eye(2), objects=np.array([None]))
    with mlshim.np_load(f"{root}/z.npz", mmap_mode="r") as archive:
        assert isinstance(archive, np.lib.npyio.NpzFile) and sorted(archive) == ["arr_0", "named", "objects"]
        assert archive["arr_0"].tolist() == [0, 1, 2] and archive.f.named.tolist() == [[1, 0], [0, 1]]
        assert (archive.zip.infolist()[0].compress_type != 0) == save.endswith("compressed")
        with pytest.raises(ValueError, match="allow_pickle"):
            archive["objects"]
        with pytest.raises(KeyError):
            archive["absent"]
        stream = archive.fid
    assert stream.closed


def test_memory_maps(root):
    mlshim.np_save(f"{root}/m", np.arange(4))
    mapped = mlshim.np_load(f"{root}/m.npy", mmap_mode="r")
    assert isinstance(mapped, np.memmap) and mapped.tolist() == [0, 1, 2, 3] and not mapped.flags.writeable
    mlshim.np_load(f"{root}/m.npy", "c")[0] = 9
    assert mlshim.np_load(f"{root}/m.npy")[0] == 0
    mlshim.np_load(f"{root}/m.npy", "r+")[1] = 8
    with mlshim.staged(f"{root}/m.npy", "r+") as path:
        np.load(path, "r+")[0] = 7
    assert mlshim.np_load(f"{root}/m.npy").tolist() == [7, 8, 2, 3]


def test_a_header_that_claims_too_much_is_refused_before_allocating(root):
    put(f"{root}/huge.npy", lying_npy(2**50))  # Allocating this would raise MemoryError.
    put(f"{root}/short.npy", lying_npy(3))
    put(f"{root}/header.npy", lying_npy(2)[:30])
    for name in ("huge", "short", "header"):
        for mmap_mode in (None, "r"):
            with pytest.raises(ValueError, match=f"{name}.npy is truncated"):
                mlshim.np_load(f"{root}/{name}.npy", mmap_mode)
    with mlshim.open(f"{root}/z.npz", "wb") as f, zipfile.ZipFile(f, "w") as archive:
        archive.writestr("a.npy", lying_npy(2**50))
    with mlshim.np_load(f"{root}/z.npz") as archive, pytest.raises(ValueError, match="truncated"):
        archive["a"]


def test_empty_missing_and_bad_arguments(root):
    put(f"{root}/empty", b"")
    with pytest.raises(EOFError):
        mlshim.np_load(f"{root}/empty")
    with pytest.raises(FileNotFoundError):
        mlshim.np_load(f"{root}/missing.npy")
    with pytest.raises(ValueError, match="encoding must be"):
        mlshim.np_load(f"{root}/empty", encoding="utf-16")


def test_one_member_of_an_archive_is_fetched_alone(safe_bucket, local_cloud):
    filler = np.zeros(10_000_000, "u1")
    np.savez(out := io.BytesIO(), before=filler, small=np.arange(999), after=filler)
    local_cloud.put(f"{safe_bucket}/z.npz", out.getvalue())
    with mlshim.np_load(f"{safe_bucket}/z.npz") as archive:
        assert archive["small"].tolist() == list(range(999))
    assert sum(request.bytes_out for request in local_cloud.requests) < 2**20


def test_a_failed_save_keeps_a_loadable_file(bucket, local_cloud, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    local_cloud.deny("storage.objects.create")
    with pytest.raises(PermissionError, match="kept in"):
        mlshim.np_save(f"{bucket}/a", np.arange(3))
    assert [np.load(path).tolist() for path in tmp_path.glob("mlshim-unsaved-*/a.npy")] == [[0, 1, 2]]


def test_file_objects_and_local_paths_go_to_numpy(tmp_path):
    mlshim.np_save(out := io.BytesIO(), [1, 2])
    mlshim.np_save(tmp_path / "a", [3])
    assert mlshim.np_load(io.BytesIO(out.getvalue())).tolist() == [1, 2]
    assert mlshim.np_load(tmp_path / "a.npy", "r+").tolist() == [3]


def test_a_masked_array_is_refused_as_on_a_disk(bucket, local_cloud, tmp_path):
    for path in (tmp_path / "m.npy", f"{bucket}/m.npy"):
        with pytest.raises(NotImplementedError):
            mlshim.np_save(path, np.ma.array([1, 2], mask=[0, 1]))
    assert not local_cloud.list(bucket)


@pytest.mark.parametrize("size", [9_000_000, 18_000_000], ids=["stream", "parallel"])
def test_an_array_that_changes_during_its_upload_is_stored(size, bucket, local_cloud):
    live = np.zeros(size, np.uint8)
    local_cloud.inject(lambda: live.fill(live[0] + 1), op="upload_start", times=None)
    mlshim.np_save(f"{bucket}/live.npy", live)
    assert mlshim.np_load(f"{bucket}/live.npy").shape == live.shape and len(local_cloud.list(bucket)) == 1
