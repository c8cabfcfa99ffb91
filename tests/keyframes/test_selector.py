"""The network, its cues, the losses and the baselines."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from scatterzoo.core.errors import UserError
from scatterzoo.data.videos.data import pad
from scatterzoo.data.videos.video import Video
from scatterzoo.layers import topk_mask
from scatterzoo.models.keyframes import baselines, cues, losses, model
from scatterzoo.models.keyframes.model import FCNConfig, SumFCN, log_odds
from scatterzoo.models.keyframes.resampling import evenly_spaced, restored
from scatterzoo.models.keyframes.selector import Inputs, Selector

NETWORKS = {
    "small": FCNConfig([4, 4, 4], [2, 2, 2], 4, [2, 1, 0], 4, "linear", "layer", 0.0, 0.0),
    "paper": FCNConfig([4, 4, 4, 8, 8], [2, 2, 3, 3, 3], 8, [4], 4, "learned", "batch", 0.0, 0.0),
}
EVERYTHING = Inputs(raw=True, content=3, content_dropout=0.0, similarity=True, position=True)


@pytest.mark.parametrize("name", NETWORKS)
def test_padding_changes_nothing(name):
    selector = Selector(6, inputs=EVERYTHING, network=NETWORKS[name]).eval()
    videos = [torch.randn(length, 6) for length in (1, 2, 31, 33, 70)]
    features, valid = pad(videos)
    together, _ = selector.logits(features.masked_fill(~valid[..., None], torch.nan), valid)
    for row, video in zip(together, videos, strict=True):
        alone, _ = selector.logits(*pad([video]))
        torch.testing.assert_close(row[:, : len(video)], alone[0], atol=1e-5, rtol=1e-4)


def test_linear_upsampling_cannot_favour_every_second_step():
    logits, _ = SumFCN(3, NETWORKS["small"])(torch.ones(1, 256, 3), torch.ones(1, 256, dtype=bool))
    assert logits[0, :, 96:160].std(1).max() < 1e-6


@pytest.mark.parametrize("stride", [2, 16])
def test_upsampling_starts_as_linear_interpolation(stride):
    x = torch.randn(2, 3, 5)
    expected = F.interpolate(F.pad(x, (1, 1)), scale_factor=stride, mode="linear")
    for layer in (model.Interpolate(stride), model.learned_upsampling(3, stride)):
        torch.testing.assert_close(layer(x), expected[..., stride:-stride])


def test_masked_batch_norm_is_torchs_on_the_valid_steps():
    ours, theirs = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    x, valid = pad([torch.randn(5, 3), torch.randn(2, 3)])
    torch.testing.assert_close(model.masked_batch_norm(ours, x, valid)[valid], theirs(x[valid]))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_batch_statistics_leave_padding_out():
    selector = Selector(6, inputs=EVERYTHING, network=NETWORKS["paper"]).double()
    features, valid = pad([torch.randn(100, 6), torch.randn(70, 6)])
    wider, _ = selector.logits(F.pad(features, (0, 0, 0, 90)).double(), F.pad(valid, (0, 90)))
    tight, _ = selector.logits(features.double(), valid)
    torch.testing.assert_close(wider[..., :100].mT[valid], tight.mT[valid])


def test_two_by_320_scores_become_exactly_y_ones_with_gradient_for_the_rest():
    features, valid = pad([torch.randn(320, 6)])
    logits, _ = Selector(6, inputs=EVERYTHING, network=NETWORKS["paper"]).logits(features, valid)
    logits.retain_grad()
    mask = topk_mask(log_odds(logits), 16)[0]
    losses.coverage(features[0], mask).backward()
    assert logits.shape == (1, 2, 320)
    assert mask.tolist().count(1) == 16 and mask.tolist().count(0) == 304
    assert logits.grad[0][:, mask == 0].ne(0).all()


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_coverage_slope_is_the_effect_of_adding_or_dropping_each_step(count):
    features, chosen = torch.randn(12, 4), set(range(0, 2 * count, 2))

    def distance(steps):
        return baselines.mean_distance(features, torch.tensor(sorted(steps))) if steps else 2.0

    mask = torch.tensor([float(i in chosen) for i in range(12)], requires_grad=True)
    (loss := losses.coverage(features, mask)).backward()
    effects = [distance(chosen | {i}) - distance(chosen - {i}) for i in range(12)]
    assert loss.item() == pytest.approx(distance(chosen), abs=1e-6)
    assert mask.grad.tolist() == pytest.approx(effects, abs=1e-6)


def test_the_papers_losses_match_plain_formulas():
    rebuilt, features = torch.randn(2, 1, 9, 4)
    mask = torch.tensor([[0.0, 1, 0, 1, 0, 0, 1, 0, 0]])
    pairs = itertools.permutations(rebuilt[0, [1, 3, 6]], 2)
    cosine = np.mean([F.cosine_similarity(a, b, dim=0) for a, b in pairs])
    error = (rebuilt - features)[0, [1, 3, 6]].square().sum() / 3
    assert model.diversity(rebuilt, mask).item() == pytest.approx(cosine, abs=1e-6)
    torch.testing.assert_close(model.reconstruction(rebuilt, features, mask), error)

    logits, valid = torch.randn(1, 2, 9), torch.arange(9)[None] < 8
    weighted = F.cross_entropy(logits[..., :8], mask[:, :8].long(), torch.tensor([1 / 5, 1 / 3]))
    torch.testing.assert_close(model.supervised_loss(logits, mask, valid), weighted)


def test_regression_ignores_offsets_and_padding():
    scores, importance = torch.tensor([[[4.0, 6, 99]], [[10.0, 30, -5]]])
    assert losses.regression(scores, importance, torch.tensor([[True, True, False]])) == 0


def test_blockwise_cues_match_the_whole_matrix(scenes):
    features = torch.from_numpy(scenes([50] * 12, noise=0.5)).double()
    unit, steps = F.normalize(features, dim=1), torch.arange(600)
    near = (1 - unit @ unit.T).where((steps[:, None] - steps).abs() <= 256, torch.nan)
    relative = near / near.nanmean(1).mean()
    density = (1 - relative).relu().nansum(1)
    denser = relative.nan_to_num(2).where(density > density[:, None], 2).amin(1)
    lagged = (unit - unit[(steps + 4).clamp(max=599)]).norm(dim=1)
    found = cues.similarity_cues(features)
    for column, expected in {1: near.nanmean(1), 8: lagged, 11: density.log(), 14: denser}.items():
        expected = (expected - expected.mean()) / expected.std(correction=0)
        assert torch.isclose(found[:, column], expected, atol=1e-4).float().mean() > 0.98


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_cues_of_a_still_or_blank_video_are_finite(length, value):
    for cue in cues.similarity_cues, cues.position_cues, cues.content:
        assert cue(torch.full((length, 8), value)).isfinite().all()


def test_only_the_best_of_several_look_alikes_keeps_its_score():
    features = torch.tensor([[1.0, 0], [1, 0], [1, 0], [1, 1], [0, 1]])
    distances = cues.distinctness(features, torch.tensor([1.0, 5, 5, 0, 2])).exp() - 0.01
    assert distances.tolist() == pytest.approx([0, 1, 0, 1 - 0.5**0.5, 1], abs=1e-6)
    far_apart = torch.cat([features[:1], features[4:].expand(1024, 2), features[:1]])
    assert cues.distinctness(far_apart, -torch.arange(1026.0))[-1] > 0


def test_resampled_scores_return_to_each_videos_own_steps():
    scores, valid = torch.randn(2, 12), torch.arange(30) < torch.tensor([[30], [7]])
    for row, found, length in zip(scores, restored(scores, valid), (30, 7), strict=True):
        expected = F.interpolate(row[None, None], length, mode="linear")[0, 0]
        torch.testing.assert_close(found[:length], expected)


def test_greedy_matches_a_plain_loop():
    features, chosen = torch.randn(40, 5), []
    for _ in range(6):
        options = [baselines.mean_distance(features, torch.tensor([*chosen, i])) for i in range(40)]
        chosen.append(int(np.argmin(options)))
    assert baselines.greedy(features, 6).tolist() == chosen
    assert evenly_spaced(20, 4).tolist() == [2, 7, 12, 17]


def test_each_linear_baseline_sees_only_its_own_inputs(scenes):
    features = [torch.from_numpy(scenes([20] * 10, seed=seed)) for seed in range(13)]
    videos = [Video("v", f, np.arange(200), 200) for f in features[:12]]
    linear = baselines.LinearBaselines(16)
    linear.fit(videos, [video.features[:, 0].numpy() for video in videos])
    fit = {k: np.corrcoef(s, features[12][:, 0])[0, 1] for k, s in linear(features[12]).items()}
    assert fit["ridge"] > 0.8 > fit["position"]
    assert np.array_equal(linear(features[0])["position"], linear(features[1])["position"])


def test_a_network_that_cannot_be_built_is_refused(build):
    with pytest.raises(UserError, match="widths and depths"):
        build("model=keyframes", "model.network.depths=[1,1,1,1]")
