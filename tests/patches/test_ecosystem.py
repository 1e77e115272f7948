"""Libraries that reach a bucket through fsspec or a client of their own, each saving and loading under `mlshim run`."""

import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.slow

ON_FSSPEC = """
    import sys
    sys.modules["tensorflow"] = None  # With it, TensorBoard and etils would use its client.
    import datasets, lightning, pandas, torch, torch.distributed.checkpoint as dcp, zarr
    from etils import epath
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.demos.boring_classes import BoringModel
    from lightning.pytorch.loggers import CSVLogger
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter
    root = "gs://bucket/run"

    with SummaryWriter(f"{root}/board") as writer:
        for step in range(50):
            writer.add_scalar("loss", step, step)
    assert len(EventAccumulator(f"{root}/board").Reload().Scalars("loss")) == 50

    class Model(BoringModel):
        def training_step(self, batch, index):
            self.log("index", float(index))
            return super().training_step(batch, index)

    def fit(epochs, **options):
        trainer = lightning.Trainer(
            max_epochs=epochs, limit_train_batches=4, limit_val_batches=0, log_every_n_steps=1, accelerator="cpu",
            logger=CSVLogger(root, version=epochs, flush_logs_every_n_steps=1), enable_progress_bar=False,
            callbacks=[ModelCheckpoint(f"{root}/checkpoints", save_last=True)])
        trainer.fit(Model(), **options)
        return list(pandas.read_csv(f"{root}/lightning_logs/version_{epochs}/metrics.csv")["step"])

    assert fit(2) == list(range(8)) and fit(3, ckpt_path="last") == [8, 9, 10, 11]

    state = {"weight": torch.zeros(5)}
    dcp.save({"weight": torch.arange(5.0)}, checkpoint_id=f"{root}/sharded")
    dcp.load(state, checkpoint_id=f"{root}/sharded")
    assert state["weight"].tolist() == [0, 1, 2, 3, 4]

    rows = {"number": [1, 2, 3]}
    datasets.Dataset.from_dict(rows).save_to_disk(f"{root}/set")
    assert datasets.load_from_disk(f"{root}/set").to_dict() == rows
    pandas.DataFrame(rows).to_parquet(f"{root}/table/part.parquet")
    assert pandas.read_parquet(f"{root}/table").to_dict("list") == rows
    for streaming in (False, True):
        loaded = datasets.load_dataset("parquet", data_files=f"{root}/table/*.parquet", streaming=streaming)
        assert [row["number"] for row in loaded["train"]] == rows["number"]
    pandas.DataFrame({"number": [4, 5, 6]}).to_parquet(f"{root}/table/part.parquet")
    datasets.config.HF_HUB_OFFLINE = True
    assert datasets.load_dataset(f"{root}/table")["train"].to_dict() == {"number": [4, 5, 6]}

    zarr.open_array(f"{root}/array", mode="w", shape=(6,), chunks=(2,), dtype="i4")[:] = range(6)
    assert zarr.open_array(f"{root}/array", mode="r")[1:5].tolist() == [1, 2, 3, 4]

    folder = epath.Path(root) / "notes"
    folder.mkdir(parents=True)
    (folder / "a.txt").write_text("hello")
    (folder / "a.txt").rename(folder / "b.txt")
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("b.txt", "hello")]
    folder.rmtree()
    assert not folder.exists()

    import fsspec
    assert type(fsspec.filesystem("gs", token="anon")).__module__.startswith("gcsfs.")
"""

ORBAX = """
    import sys
    sys.modules["tensorflow"] = None
    import numpy, orbax.checkpoint as ocp
    from flax.training import checkpoints
    tree = {"weight": numpy.arange(4.0)}
    with ocp.CheckpointManager("gs://bucket/run", options=ocp.CheckpointManagerOptions(max_to_keep=1)) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave(tree))
    with ocp.CheckpointManager("gs://bucket/run") as manager:
        assert manager.all_steps() == [2] and manager.restore(2)["weight"].tolist() == [0, 1, 2, 3]
    checkpoints.save_checkpoint("gs://bucket/flax", tree, 5)
    assert checkpoints.restore_checkpoint("gs://bucket/flax", None)["weight"].tolist() == [0, 1, 2, 3]
"""

# gcsfs and TensorStore pass a proxy by, so these run where there is no network but the loopback.
LAUNCH = """
    import fcntl, os, socket, struct, subprocess, sys
    from mlshim.testing import LocalCloud
    fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running.
    with LocalCloud() as cloud:
        cloud.create_bucket("bucket")
        env = {**os.environ, **cloud.env, "TENSORSTORE_GCS_HTTP_URL": cloud.url, "HF_HOME": os.path.abspath("hub")}
        env["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
        status = subprocess.call([sys.executable, "-m", "mlshim", "run", "task.py"], env=env)
        print(*cloud.list("gs://bucket/"))
    sys.exit(status)
"""


@pytest.mark.parametrize(
    ("source", "needs", "stored"),
    [
        (ON_FSSPEC, "datasets etils gcsfs lightning tensorboard zarr", "gs://bucket/run/checkpoints/last.ckpt"),
        (ORBAX, "flax orbax", "gs://bucket/run/2/default/manifest.ocdbt"),
    ],
    ids=["fsspec", "orbax"],
)
def test_they_save_and_load(tmp_path, source, needs, stored):
    if missing := [name for name in needs.split() if not importlib.util.find_spec(name)]:
        pytest.skip(f"{missing[0]} is not installed")
    alone = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace")
    (tmp_path / "task.py").write_text(textwrap.dedent(source))
    env = {name: value for name, value in os.environ.items() if not name.startswith("_MLSHIM_")}
    command = [*alone, sys.executable, "-c", textwrap.dedent(LAUNCH)]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-6000:]
    assert stored in done.stdout.split()


@pytest.mark.tensorflow
def test_autograph_rewrites_none_of_mlshim(run_python, local_cloud):
    local_cloud.create_bucket("bucket")
    source = """
        import numpy, tensorflow as tf, mlshim
        from tensorflow.python.autograph.impl import api
        rewritten, convert = [], api._convert_actual
        api._convert_actual = lambda f, context: rewritten.append(f.__code__.co_filename) or convert(f, context)
        mlshim.np_save("gs://bucket/x.npy", numpy.arange(3))

        def by_name(index):
            return tf.constant(mlshim.np_load("gs://bucket/x.npy"))[index]

        def unchanged(index):
            with open("gs://bucket/note", "w") as file:
                file.write("traced")
            return tf.constant(numpy.load("gs://bucket/x.npy"))[index] + len(mlshim.fs.listdir("gs://bucket"))

        assert list(tf.data.Dataset.range(3).map(by_name).as_numpy_iterator()) == [0, 1, 2]
        mlshim.install()
        assert list(tf.data.Dataset.range(3).map(unchanged).as_numpy_iterator()) == [2, 3, 4]
        assert set(rewritten) == {__file__}, rewritten
    """
    done = run_python(source)
    assert done.returncode == 0, done.stderr[-3000:]
