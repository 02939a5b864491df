"""The examples that need the extra `examples`."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def status_of(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    with pytest.raises(SystemExit) as ending, torch.backends.cudnn.flags(enabled=True):
        runpy.run_path(EXAMPLES / name, run_name="__main__")
    return ending.value.code


def test_the_loss_curve_follows_pytorchs(monkeypatch, capsys):
    pytest.importorskip("sklearn")
    assert status_of(monkeypatch, "train_digits.py", "--epochs=2") == 0
    first, second = (float(line.split()[2]) for line in capsys.readouterr().out.splitlines()[2:4])
    assert second < first / 2


def test_a_picture_gets_pytorchs_labels(monkeypatch, capsys, tmp_path):
    transformers, image = pytest.importorskip("transformers"), pytest.importorskip("PIL.Image")
    small = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1], num_labels=7)
    transformers.ResNetForImageClassification(small).save_pretrained(tmp_path)
    image.radial_gradient("L").resize((300, 200)).save(picture := tmp_path / "grey.png")

    assert status_of(monkeypatch, "classify.py", picture, "--model", tmp_path) == 0
    printed = capsys.readouterr().out
    assert printed.count("LABEL_") == 5 and printed.count(" ms") == 2
    assert status_of(monkeypatch, "classify.py", tmp_path / "config.json") == 2
    assert "cannot identify image" in capsys.readouterr().err
