"""FrameSelector, and learning from each video's label alone."""

import doctest
from collections import Counter

import numpy as np
import pytest
import torch

from scatterzoo.core.errors import UserError
from scatterzoo.data.videos.classes import VideoClasses
from scatterzoo.models.keyframes import FrameSelector, frame_selector
from scatterzoo.models.keyframes.classifier import Whitening


@pytest.mark.parametrize("size", [1, 7])
def test_frame_selector_gives_rows_in_order_and_learns_from_their_loss(size):
    selector, features = FrameSelector(size, 3), torch.randn(2, 12, size)
    frames, indices = selector(features)
    assert torch.equal(indices, selector.scores(features).topk(3).indices.sort().values)
    assert torch.equal(frames, features.take_along_dim(indices[..., None], 1))
    frames.square().sum().backward()
    assert all(parameter.grad.any() for parameter in selector.parameters())


def test_frame_selector_ignores_padding():
    selector, features = FrameSelector(5, 3), torch.randn(1, 12, 5)
    features[:, 7:] = torch.nan
    padded = selector(features, torch.arange(12)[None] < 7)
    torch.testing.assert_close(padded, selector(features[:, :7]))
    attention_mask = (torch.arange(12)[None] < 7).long()
    torch.testing.assert_close(selector(features, attention_mask), padded)
    with pytest.raises(ValueError, match=r"\[videos, frames, 5\], not \[12, 5\]"):
        selector(features[0])
    assert doctest.testmod(frame_selector) == (0, 2)


def test_whitening_gives_unit_variance_and_less_correlation():
    features, whitening = torch.randn(500, 6) + torch.randn(500, 1) + 1, Whitening(6)
    whitening.fit(features.split(100))
    white = whitening(features)
    assert white.mean(0).abs().max() < 1e-4 and white.square().mean() == pytest.approx(1, abs=1e-3)
    assert white.T.corrcoef().triu(1).abs().max() < features.T.corrcoef().triu(1).max() / 2


def folders(root, **counts):
    for label, count in counts.items():
        (root / label).mkdir(parents=True)
        for n in range(count):
            np.save(root / label / f"{n}.npy", np.full((3, 4), n + 100 * ord(label[0])))
    return root


def test_every_split_keeps_the_classes_shares(tmp_path):
    data = VideoClasses(train=folders(tmp_path, cat=20, dog=10), val_share=0.25)
    counts = [Counter(v.label for v in data.videos(split)) for split in ("train", "val", "test")]
    assert counts == [{"cat": 12, "dog": 6}, {"cat": 4, "dog": 2}, {"cat": 4, "dog": 2}]
    assert sorted(data.notes()) == [
        "2 classes, with their numbers of videos: 'cat' (20), 'dog' (10).",
        "With no data.test, 6 of the 30 training videos are held out in its place.",
        "With no data.val, 6 of the 30 training videos are held out in its place.",
    ]


def test_bad_folders_are_explained(tmp_path):
    train = folders(tmp_path / "train", cat=5, dog=5)
    with pytest.raises(UserError, match="has one class, 'cat'"):
        VideoClasses(train=folders(tmp_path / "one", cat=5)).learn_metadata()
    with pytest.raises(UserError, match="in no class's folder"):
        VideoClasses(train=train / "cat").learn_metadata()
    with pytest.raises(UserError, match="'cats', which the model does not know. Did you mean cat"):
        VideoClasses(train=train, test=folders(tmp_path / "test", cats=1)).videos("test")
    with pytest.raises(UserError, match="Give data.train= a folder"):
        VideoClasses().learn_metadata()


def test_chosen_frames_beat_even_ones_and_are_the_ones_that_matter(build, fit, labelled, rng):
    examples = list(labelled(64, size=32, length=40))
    pairs = [example[:2] for example in examples]
    task, data = build(
        "experiment=keyframes_classes",
        "model.k=3",
        train=pairs[:22],
        val=pairs[22:24],
        test=pairs[24:],
    )
    fit(task, lambda _: data.batch("train", list(range(22)), rng), 10, 2e-3)
    with task.evaluating():
        results = task.evaluation_step(data.batch("test", list(range(40)), rng), final=True)
    found = task.summarize(results)
    assert found["accuracy"] >= 0.95 and found["baseline/even/accuracy"] < 0.8
    for (features, label, start), result in zip(examples[24:28], results, strict=False):
        predicted = task.predict(features)
        assert predicted.label == label == max("ab", key=predicted.probabilities.get)
        assert predicted.steps.tolist() == result["keyframes"] and start + 1 in predicted.steps
    assert task.predict(features[:2]).steps.tolist() == [0, 1]  # Shorter than k.
    assert np.array_equal(task.extract_features(features, fps=4), features[::2])
