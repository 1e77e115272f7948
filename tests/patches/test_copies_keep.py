"""A copy, a move or an edit keeps what it would keep on a disk, or is refused."""

import os

import pytest
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from support.dropin import printed

TIMES = """
os.mkdir("saved")
for step in (9, 10, 11):
    Path(f"saved/ckpt-{step}").write_text("x")
    os.utime(f"saved/ckpt-{step}", ns=(0, step * 10**17 + 1))

def run(top):
    os.makedirs(f"{top}/single")
    shutil.copytree("saved", f"{top}/up")
    shutil.copytree(f"{top}/up", f"{top}/across")
    shutil.copytree(f"{top}/up", f"{top}/some", ignore=shutil.ignore_patterns("*-9"))
    shutil.copytree(f"{top}/up", f"{top}/fresh", copy_function=shutil.copy)
    shutil.move(f"{top}/across", f"{top}/moved")
    shutil.copy2("saved/ckpt-9", f"{top}/single/a")
    shutil.copy2(f"{top}/single/a", f"{top}/single/b")
    shutil.copy(f"{top}/single/a", f"{top}/single/c")
    os.replace(f"{top}/single/b", f"{top}/single/d")
    changes = {"e": Path.touch, "f": lambda p: p.open("a").write("y"), "g": lambda p: os.utime(p, (1, 4e8))}
    for name, change in changes.items():
        change(Path(shutil.copy2("saved/ckpt-9", f"{top}/single/{name}")))
    shutil.copystat("saved/ckpt-10", shutil.copy("saved/ckpt-9", f"{top}/single/h"))
    back = "back-" + top[0]
    shutil.copytree(top, back)
    shutil.move(f"{top}/up/ckpt-10", f"{back}/one")
    shutil.move(f"{back}/up", f"{top}/again")
    found = [(each, path) for each in (top, back) for path in sorted(glob.glob(f"{each}/**", recursive=True))]
    return [(p[len(each) :], min(os.stat(p).st_mtime_ns, 12 * 10**17)) for each, p in found if os.path.isfile(p)]

print(json.dumps([run("disk"), run("gs://bkt/top")]))
"""


@pytest.mark.parametrize("denied", ["storage.buckets.get", "storage.objects.update"])
def test_times_are_kept_and_renewed_as_on_a_disk(installed, cloud, denied):
    cloud.deny(denied)
    disk, bucket = printed(installed(TIMES))
    assert bucket == disk and ["/moved/ckpt-11", 11 * 10**17 + 1] in bucket and ["/single/c", 12 * 10**17] in bucket


def test_a_move_takes_no_link_out_of_its_folder(installed, cloud, tmp_path):
    (tmp_path / "secret").write_text("private")
    links = {"file": "../secret", "folder": "..", "nothing": "missing", "loop": ".", "inside": "a"}
    for name, target in links.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "a").write_text("mine")
        (tmp_path / name / "link").symlink_to(target)
    (tmp_path / "pipe").mkdir()
    os.mkfifo(tmp_path / "pipe/p")
    calls = [f"shutil.move({name!r}, 'gs://bkt/{name}')" for name in (*links, "file/link", "folder/link", "pipe")]
    calls.append("shutil.copy2('file/link', 'gs://bkt/copy', follow_symlinks=False)")
    results = printed(installed(f"outcomes(*{calls!r})"))
    assert [call for call, result in results.items() if "[Errno 95]" not in result] == [calls[4]]
    assert {url: cloud.get(url) for url in cloud.list("gs://bkt")} == {
        f"gs://bkt/inside/{n}": b"mine" for n in ("a", "link")
    }
    assert all((tmp_path / name / "link").is_symlink() for name in list(links)[:4])


def test_appends_edits_copies_and_moves_keep_an_objects_attributes(installed, cloud):
    client = storage.Client("p", AnonymousCredentials(), client_options={"api_endpoint": cloud.url})
    client._bucket_metadata_cache = None
    wanted = {
        "cache_control": "no-store",
        "content_disposition": "inline",
        "content_language": "de",
        "content_type": "a/b",
    }
    for name, size in {"small": 1, "large": 2 << 20, "edited": 1}.items():
        blob = client.bucket("bkt").blob(name)
        for key, value in {**wanted, "metadata": {"owner": "team"}}.items():
            setattr(blob, key, value)
        blob.upload_from_string(bytes(size), "a/b")
    installed("""
        for name, mode in {"small": "a", "large": "a", "edited": "r+"}.items():
            with open(f"gs://bkt/{name}", mode) as file:
                file.write("more")
        shutil.copy("gs://bkt/small", "gs://bkt/copy")
        os.rename("gs://bkt/copy", "gs://bkt/moved")
    """)
    blobs = list(client.list_blobs("bkt"))
    assert {blob.name: blob.size for blob in blobs} == {"small": 5, "large": (2 << 20) + 4, "edited": 4, "moved": 5}
    assert all(
        {key: getattr(blob, key) for key in wanted} == wanted and blob.metadata["owner"] == "team" for blob in blobs
    )
