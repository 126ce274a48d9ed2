"""The default experiment, and the table of letter pairs that it must beat."""

import math

import pytest
import torch
from torch.utils.data import TensorDataset

import netsim as ns


def test_the_default_experiment_repeats_no_sample():
    task = ns.tasks.code_gpt()
    assert len(task.train) > 8 * 3000 * task.batch_size
    assert len(task.test) == 1024


def test_a_python_without_its_source_is_refused(tmp_path, monkeypatch):
    (tmp_path / "os.py").write_text("pass\n")
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    with pytest.raises(ValueError, match=r"only 5 bytes .* char_gpt\(text="):
        ns.tasks.code_gpt()


def test_letter_pairs_are_counted_in_training_and_scored_held_out():
    def windows(*ids):
        return TensorDataset(torch.tensor([ids[:-1]]), torch.tensor([ids[1:]]))

    # After a 0 came a 1 twice and a 0 once. After a 1 came a 0 once, and never a 1.
    task = ns.tasks.char_gpt(8, 1, 4).replace(train=windows(0, 0, 1, 0, 1), test=windows(0, 1, 1))
    expected = -(math.log(2.1 / 3.2) + math.log(0.1 / 1.2)) / 2
    assert ns.tasks.bigram_loss(task) == pytest.approx(expected)


def test_only_text_has_letter_pairs():
    points = TensorDataset(torch.zeros(8, 2), torch.zeros(8, 2))
    with pytest.raises(ValueError, match="windows of tokens"):
        ns.tasks.bigram_loss(ns.tasks.char_gpt(8, 1, 4).replace(train=points))
    with pytest.raises(TypeError, match="must be a Task"):
        ns.tasks.bigram_loss(ns.tasks.transformer())
