import os
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

from mlshim._core import proc

EXAMPLE = Path(__file__).parents[2] / "examples" / "fine_tune"

SMALL_MODEL = f"""
import transformers
words = sorted(set(open({str(EXAMPLE / "reviews.csv")!r}).read().replace(",", " ").split()))
vocab = {{word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}}
transformers.BertTokenizer(vocab).save_pretrained("base")
config = transformers.BertConfig(
    vocab_size=len(vocab), hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
)
transformers.BertModel(config).save_pretrained("base")
"""


def test_the_trainer_never_names_mlshim():
    assert "mlshim" not in (EXAMPLE / "train.py").read_text().lower()


@pytest.mark.slow
@pytest.mark.skipif(not (find_spec("transformers") and find_spec("accelerate")), reason="needs Hugging Face")
def test_two_ranks_are_killed_and_resume_on_a_clean_disk_to_the_weights_of_a_local_run(
    local_cloud, run_python, tmp_path
):
    def start(machine, launcher, model, output):
        (folder := tmp_path / machine).mkdir()
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        command = [sys.executable, *launcher, *torchrun, EXAMPLE / "train.py", "--model", model, "--output", output]
        env = {**os.environ, "TMPDIR": str(folder), "HF_HUB_OFFLINE": "1", "ACCELERATE_USE_CPU": "1"}
        return subprocess.Popen(
            command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def finish(process):
        output = process.communicate()[0]
        assert process.returncode == 0 and "mlshim:" not in output, output
        return output

    assert run_python(SMALL_MODEL).returncode == 0
    local_cloud.create_bucket("bkt")
    local_cloud.fill("gs://bkt/base", tmp_path / "base")
    remote = (["-m", "mlshim", "run"], "gs://bkt/base", "gs://bkt/out")

    def lose_the_machine():
        proc.kill_descendants(first.pid)
        first.kill()
        killed.set()

    killed = threading.Event()
    local_cloud.inject(lose_the_machine, op="write", name="out/checkpoint-9/optimizer.pt")
    first, local = start("first", *remote), start("laptop", [], tmp_path / "base", "out")
    output = first.communicate()[0]
    assert killed.is_set(), output
    assert "resuming from gs://bkt/out/checkpoint-6" in finish(start("second", *remote))
    finish(local)
    final = (tmp_path / "laptop/out/final/model.safetensors").read_bytes()
    assert local_cloud.get("gs://bkt/out/final/model.safetensors") == final
    assert final != local_cloud.get("gs://bkt/out/checkpoint-9/model.safetensors")
    assert {url.split("/")[4] for url in local_cloud.list("gs://bkt/out/c")} == {"checkpoint-9", "checkpoint-12"}
