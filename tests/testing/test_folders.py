"""Hierarchical buckets, and rights on a prefix."""

from urllib.parse import quote

import pytest

from mlshim.testing import LocalCloud

FOLDERS = "/storage/v1/b/h/folders"


@pytest.fixture(autouse=True)
def _bucket(local_cloud):
    local_cloud.create_bucket("h", hierarchical=True)


def folder(name, to=None):
    return f"{FOLDERS}/{quote(name, safe='')}" + (f"/renameTo/folders/{quote(to, safe='')}" if to else "")


def listed(api, path, **params):
    names = []
    while True:
        page = api.get(path, params=params).json()
        names += [*page.get("prefixes", ()), *(item["name"] for item in page.get("items", ()))]
        params["pageToken"] = page.get("nextPageToken")
        if not params["pageToken"]:
            return sorted(names)


@pytest.mark.parametrize("page_size", [1, 1000])
def test_a_folder_outlives_its_objects_and_is_listed_on_request(api, local_cloud, page_size):
    local_cloud.page_size = page_size
    for name in ("a/b/x", "a/c/x", "a/c.txt", "a/d/e/x"):
        api.write(name, b"", "h")
    for name in ("a/b/x", "a/d/e/x"):
        local_cloud.delete(f"gs://h/{name}")
    objects = {"path": "/storage/v1/b/h/o", "prefix": "a/", "delimiter": "/"}
    assert listed(api, **objects) == ["a/c.txt", "a/c/"]
    assert listed(api, **objects, includeFoldersAsPrefixes="true") == ["a/b/", "a/c.txt", "a/c/", "a/d/"]
    assert listed(api, FOLDERS, prefix="a/", startOffset="a/c") == ["a/c/", "a/d/", "a/d/e/"]
    assert [api.delete(folder(name)).status_code for name in ("a/c/", "a/d/", "a/b/", "a/b/")] == [409, 409, 204, 404]


def test_a_folder_needs_its_parent_and_a_new_name(api):
    def create(name, **params):
        return api.post(FOLDERS, json={"name": name}, params=params).status_code

    assert [create("a/b"), create("a/b", recursive="true"), create("a/b/"), create("a/c/")] == [409, 200, 409, 200]
    assert api.get(folder("a/b")).json()["name"] == "a/b/"


def test_a_rename_takes_the_whole_tree(api, local_cloud):
    for name in ("a/x", "a/b/x", "ab/x"):
        local_cloud.put(f"gs://h/{name}", name)
    local_cloud.delete("gs://h/a/b/x")
    refused = [("a/", "ab/"), ("a/", "no/parent/"), ("a/", "a/in/"), ("absent/", "z/")]
    assert [api.post(folder(*names)).status_code for names in refused] == [409, 409, 400, 404]
    assert api.post(folder("a/", "z/")).json()["done"]
    assert local_cloud.list("gs://h") == ["gs://h/ab/x", "gs://h/z/x"] and local_cloud.get("gs://h/z/x") == b"a/x"
    assert local_cloud.folders("gs://h") == ["gs://h/ab/", "gs://h/z/", "gs://h/z/b/"]


def test_a_flat_bucket_has_no_folders(api):
    layouts = [api.get(f"/storage/v1/b/{name}/storageLayout").json() for name in "bh"]
    assert [layout.get("hierarchicalNamespace") for layout in layouts] == [None, {"enabled": True}]
    assert api.get("/storage/v1/b/b/folders").status_code == 409


def test_the_next_cloud_finds_an_empty_folder(tmp_path):
    with LocalCloud(tmp_path) as cloud:
        cloud.create_bucket("h", hierarchical=True)
        cloud.put("gs://h/a/x", b"")
        cloud.delete("gs://h/a/x")
    with LocalCloud(tmp_path) as cloud:
        assert cloud.folders("gs://h") == ["gs://h/a/"]


def test_rights_on_a_prefix_cover_its_names_and_listings_alone(api, local_cloud):
    local_cloud.deny("storage.*")
    local_cloud.allow(prefix="team/")
    assert [api.write(name, b"").status_code for name in ("team/x", "team", "other/x")] == [200, 403, 403]
    assert [api.stat(name).status_code for name in ("team/x", "team/", "team")] == [200, 404, 403]
    listings = [api.get("/storage/v1/b/b/o", params={"prefix": prefix}) for prefix in ("team/", "team", "")]
    assert [each.status_code for each in listings] == [200, 403, 403]
    assert [api.compose("team/y", [part]).status_code for part in ("team/x", "other/x")] == [200, 403]
