import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "unchanged"
FILES = {"scale.pkl", "features.npy", "history.csv", "model.h5", "predictions.csv", "metrics.json"}


def test_the_trainer_never_names_mlshim():
    assert "mlshim" not in (EXAMPLE / "train.py").read_text().lower()


@pytest.mark.slow
@pytest.mark.tensorflow
def test_it_fails_on_a_bucket_and_under_mlshim_run_gives_the_files_of_a_local_folder(local_cloud, tmp_path):
    pytest.importorskip("pandas")

    def train(launcher, data_dir, output_dir, *more):
        words = [*launcher, EXAMPLE / "train.py", "--data_dir", data_dir, "--output_dir", output_dir, *more]
        return subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True)

    local_cloud.create_bucket("houses")
    for part in EXAMPLE.glob("data/*.csv"):
        local_cloud.put(f"gs://houses/data/{part.name}", part.read_bytes())
    folders = ("gs://houses/data", "gs://houses/out")

    plain = train([], *folders)
    assert plain.returncode == 1 and "no CSV files in gs://houses/data" in plain.stderr

    for done in (
        train([], EXAMPLE / "data", "out"),
        train(["-m", "mlshim", "run"], *folders, "--job-dir", "gs://houses/job"),
    ):
        assert done.returncode == 0, done.stderr
    local = {path.name: path.read_bytes() for path in tmp_path.glob("out/*")}
    stored = {url.rpartition("/")[2]: local_cloud.get(url) for url in local_cloud.list(folders[1]) if url[-1] != "/"}
    assert stored.keys() == FILES and stored == local
    metrics = json.loads(stored["metrics.json"])
    assert metrics["last_loss"] < metrics["first_loss"] / 4
    assert not (tmp_path / "gs:").exists()
