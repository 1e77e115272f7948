"""The unchanged trainer that mount.py races. It prints how long each piece of work held it."""

import json
import os
import resource
import sys
import time

import numpy as np
import torch


class Files(torch.utils.data.Dataset):
    def __init__(self, folder, count):
        self.folder, self.count = folder, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        with open(f"{self.folder}/{index:06}.bin", "rb") as file:
            data = file.read()
        assert len(data) == 65536 and int(data[:8]) == int(data[-8:]) == index
        return index


def epochs(root, options):
    files = Files(f"{root}/data", options["files"])
    loader = torch.utils.data.DataLoader(files, 32, shuffle=True, num_workers=options["workers"])
    times = []
    for _ in range(3):
        started = time.perf_counter()
        assert sorted(int(index) for batch in loader for index in batch) == list(range(len(files)))
        times.append(time.perf_counter() - started)
    yield "epochs", sum(times)
    yield "later", (times[1] + times[2]) / 2
    yield "a worker's MiB", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def walk(root, options):
    def work():
        sizes = [os.path.getsize(f"{top}/{name}") for top, _, names in os.walk(f"{root}/tree") for name in names]
        assert sum(sizes) == 100 * len(sizes) == 150_000

    yield "walk", timed(work)


def write(root, options):
    def work():
        for number in range(200):
            with open(f"{root}/out/{number}.json", "w") as file:
                file.write("x" * 2000)

    yield "write", timed(work)


def append(root, options):
    def work():
        for number in range(100):
            with open(f"{root}/out/log.txt", "a") as file:
                print(f"step {number}", file=file)

    yield "append", timed(work)
    with open(f"{root}/out/log.txt") as file:
        assert len(file.readlines()) == 100


def save(root, options):
    def work():
        torch.save(state, f"{root}/out/model.tmp")
        os.replace(f"{root}/out/model.tmp", f"{root}/out/model.pt")

    state = {"weights": torch.arange(2**26, dtype=torch.int32)}
    yield "save", timed(work)


def load(root, options):
    found = []
    yield "load", timed(lambda: found.append(torch.load(f"{root}/model.pt")))
    assert found[0]["weights"][-1] == 2**26 - 1


def loop(root, options):
    files = Files(f"{root}/data", 300)
    yield "loop", [timed(lambda: [files[index] for index in range(300)]) for _ in range(2)][1]


def memmap(root, options):
    def work():
        for step in range(200):
            assert np.memmap(f"{root}/tokens.bin", np.uint16, "r")[1000 * step] == 0

    yield "memmap", [timed(work) for _ in range(2)][1]


if __name__ == "__main__":
    root, options = sys.argv[1], json.loads(sys.argv[2])
    if options["tensorflow"]:
        import tensorflow  # noqa: F401
    os.makedirs(f"{root}/out", exist_ok=True)  # This also signs in.
    print(json.dumps(dict(globals()[options["work"]](root, options))))
