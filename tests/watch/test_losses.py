"""Which lines report a loss, and which files are models."""

import pytest

from mlshim._core import model_files
from mlshim._core.losses import REPORTS, Losses

FORMS = [
    "step 7 loss {}",
    "Train Epoch: 1 [640/60000 (1%)]\tLoss: {}",
    "\x1b[1m12/12\x1b[0m 0s 2ms/step - accuracy: 0.1 - loss: {} - val_loss: 0.3",
    "{{'loss': {}, 'learning_rate': 5e-05}}",
    '{{"train/loss": "{}"}}',
    "iter 10: train loss {}, val loss 1.9",
    "loss=tensor({}, grad_fn=<MseLossBackward0>)",
    "Loss_D: {} Loss_G: 2.0",
    "[3]\ttrain-logloss:{}",
]


def diverges(*lines):
    changes = [None]
    losses = Losses(lambda _, first: changes.append(first))
    for line in lines:
        losses.see_piece(f"{line}\n")
    return changes[-1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bad", ["nan", "NaN", "-inf"])
def test_ten_reports_in_a_row_after_a_finite_one_are_a_divergence(form, bad):
    good, bad = form.format(0.25), form.format(bad)
    assert diverges(good, *[bad] * REPORTS)[1:3] == (0.25, bad)
    assert not diverges(good, *[bad] * (REPORTS - 1))
    assert not diverges(good, *[bad] * (REPORTS - 1), good, bad)
    assert not diverges(good, *[bad] * REPORTS, good)
    assert not diverges(*[bad] * (REPORTS + 1))


@pytest.mark.parametrize(
    "form",
    [
        "best_loss={}",
        "loss_scale: {}",
        "glossary {}",
        "loss: 0.5, grad_norm: {}",
        " 40%|####      | 4/10 [00:01<00:02, 3.1batch/s, loss={}]",
        "mlshim: loss {}",
    ],
)
def test_what_only_looks_like_a_report_is_none(form):
    assert not diverges(form.format(0.25), *[form.format("nan")] * 2 * REPORTS)


def test_the_zero_that_hugging_face_logs_for_nan_counts():
    assert diverges("{'loss': 1.5, 'grad_norm': 2.0}", *["{'loss': 0.0, 'grad_norm': nan}"] * REPORTS)
    assert not diverges("{'loss': 1.5, 'grad_norm': 2.0}", *["{'loss': 0.0, 'grad_norm': 0.0}"] * REPORTS)


@pytest.mark.parametrize(
    ("name", "is_model", "is_checkpoint"),
    [
        ("mnist_cnn.pt", True, True),
        ("checkpoint-500/model.safetensors", True, True),
        ("export/saved_model.pb", True, True),
        ("model.joblib", True, True),
        ("checkpoints/state.json", False, True),
        ("checkpoints/config.json", False, False),
        ("checkpoints/events.out.tfevents.1.host", False, False),
        ("vocabulary.pkl", False, False),
        ("train.bin", False, False),
    ],
)
def test_a_file_is_known_by_its_name(name, is_model, is_checkpoint):
    url = f"gs://b/job/{name}"
    assert (model_files.is_model(url), model_files.is_checkpoint(url)) == (is_model, is_checkpoint)
