import copy
import pickle
import re
import warnings

import pytest
import torch
from torch.nn import functional as F

from scatterzoo import layers
from scatterzoo.core.errors import UserError
from scatterzoo.data.images.base import ImageBatch
from scatterzoo.data.images.digits import DrawnDigits
from scatterzoo.data.images.pixels import background
from scatterzoo.models.stn.module import SpatialTransformerTask
from scatterzoo.models.stn.stack import Stack

TRANSFORMS = ["translation", "attention", "similarity", "affine", "projective", "tps"]


def regressor(task, step=0):
    return task.network.transformers[step].regressors[0]


def shaken(task):
    for step in range(len(task.network.transformers)):
        torch.nn.init.normal_(regressor(task, step).weight, std=0.03)
    return task


@pytest.mark.parametrize("transform", ["none", *TRANSFORMS])
def test_an_untrained_network_sees_the_whole_image(make_task, transform):
    images = torch.rand(3, 1, 12, 16)
    views = make_task(transform=transform)(images).views
    torch.testing.assert_close(views[:, 0], images, atol=1e-4, rtol=0)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("heads", "per_channel"), [(1, False), (2, False), (2, True)])
def test_views_coordinates_and_matrices_agree(make_task, transform, heads, per_channel):
    task = make_task(transform=transform, heads=heads, per_channel=per_channel, channels=3, view=8)
    images = F.pad(torch.rand(4, 3, 10, 14), (1, 1, 1, 1))
    output = shaken(task)(images)
    assert output.views.shape == (4, *((3 * heads, 1) if per_channel else (heads, 3)), 6, 8)
    assert (output.matrix is None) == (transform == "tps")
    for n in range(output.views.shape[1]):
        source = images[:, n // heads, None] if per_channel else images
        torch.testing.assert_close(layers.sample(source, output.coords[:, n]), output.views[:, n])
        if output.matrix is not None:
            warped = layers.warp_projective(source, output.matrix[:, n], (6, 8))
            torch.testing.assert_close(warped, output.views[:, n], atol=1e-4, rtol=0)


@pytest.mark.parametrize("transform", ["affine", "projective", "tps"])
def test_a_later_step_acts_within_the_view_so_far(make_task, transform):
    task = make_task(transform=transform, size=(16, 16), zoom=2)
    before = task(torch.rand(2, 1, 16, 16)).coords
    down = slice(0, None, 2) if transform == "tps" else 2
    regressor(task, 1).bias.data[0, down] = 0.5  # A quarter of the view, which is 8 pixels high.
    moved = task(torch.rand(2, 1, 16, 16)).coords - before
    torch.testing.assert_close(moved, torch.tensor([2.0, 0.0]).expand_as(moved), atol=1e-4, rtol=0)


@pytest.mark.parametrize("transform", ["affine", "projective", "tps"])
def test_gradients_match_finite_differences(make_task, transform):
    task = shaken(make_task(transform=transform, view=6, zoom=1.3)).double().eval()
    images, name = torch.rand(2, 1, 12, 16).double(), "network.transformers.0.regressors.0.bias"

    def logits(bias):
        return torch.func.functional_call(task, {name: bias}, images).logits

    assert torch.autograd.gradcheck(logits, regressor(task).bias.detach().requires_grad_())


def test_coordinates_stay_exact_under_autocast(make_task):
    task, images = make_task(size=(12, 600), transform="projective"), torch.rand(2, 1, 12, 600)
    with torch.autocast("cpu", torch.bfloat16):
        views = task(images).views
    torch.testing.assert_close(views[:, 0], images, atol=1e-3, rtol=0)


def test_each_image_is_filled_with_its_own_background(make_task):
    task = make_task(channels=3, zoom=0.5)
    task.network.mean.fill_(0.5), task.network.deviation.fill_(0.2)
    paper = torch.tensor([[0.9, 0.8, 0.1], [0.0, 0.3, 1.0]])
    images = paper[:, :, None, None].repeat(1, 1, 12, 16)
    images[:, :, :7, 6:9] = 0.5  # The object may touch the edge.
    views = task(images).views[:, 0]
    torch.testing.assert_close(views[:, :, -1], paper[:, :, None].expand(2, 3, 16))


def test_the_network_and_the_canvas_agree_on_the_background(make_task):
    images = torch.rand(5, 3, 12, 16)
    corners = make_task(channels=3, zoom=0.5)(images).views[:, 0, :, :1, :1]
    torch.testing.assert_close(corners, background(images))


def test_drifting_off_the_image_warns_once_during_training(make_task):
    task = make_task().eval()
    batch = ImageBatch(torch.rand(4, 1, 12, 16), torch.zeros(4).long())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert task.summarize(task.evaluation_step(batch, final=False))["off_image"] == 0
        regressor(task).bias.data[0, 2] = 5
        with pytest.warns(UserWarning, match="drifted off the image.*100%.*model.localiser_rate"):
            task.evaluation_step(batch, final=False)
        assert task.summarize(task.evaluation_step(batch, final=False))["off_image"] == 1


def test_a_run_that_drifts_says_so_before_it_is_validated(train, monkeypatch, capsys):
    monkeypatch.setattr("scatterzoo.models.stn.module._CHECK_EVERY", 2)
    small = ["data.train_size=20", "data.val_size=4", "data.batch_size=8", "test=false"]
    train("model=stn", *small, "trainer.max_steps=6", "model.localiser_rate=1000")
    assert re.search(r"off the image: at step [135],", capsys.readouterr().err)


def test_only_the_localisers_learn_more_slowly(make_task):
    task = make_task()
    rates = {name: task.lr_multiplier(name) for name, _ in task.named_parameters()}
    assert all((rate == 0.1) == ("localiser" in n or "regressor" in n) for n, rate in rates.items())


def test_fine_tuning_matches_classes_by_name(make_task):
    source, task = make_task(), make_task(classes=["c", "new", "a"])
    fresh = task.network.head.weight[1].clone()
    with torch.no_grad():
        assert task.load_pretrained(source) == ["network.head starts afresh for 1 of 3 classes"]
    assert torch.equal(task.network.head.weight[[0, 2]], source.network.head.weight[[2, 0]])
    assert torch.equal(task.network.head.weight[1], fresh)


def test_fine_tuning_keeps_what_is_known_of_the_new_backgrounds(make_task):
    source, task = make_task(), make_task()
    source.usual_background.fill_(0.5)
    assert task.load_pretrained(source) == []
    assert task.usual_background.tolist() == [0, 1]


def test_the_constructors_defaults_are_the_default_model(build):
    task, data = build("model=stn", "data.train_size=10")
    plain = DrawnDigits(train_size=10, batch_size=128, data_dir=data.data_dir)
    assert plain.model_metadata == data.model_metadata
    assert SpatialTransformerTask(**plain.model_metadata).settings == task.settings
    assert round(sum(p.numel() for p in task.parameters()), -3) == 342_000


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda task: pickle.loads(pickle.dumps(task))])
def test_a_copy_trains_its_own_network(make_task, clone):
    task = make_task(heads=2)
    other = clone(task)
    other.loss(ImageBatch(torch.rand(4, 1, 12, 16), torch.zeros(4).long()))["loss"].backward()
    assert all(p.grad is None for p in task.parameters())
    assert all(p.grad is not None for p in other.parameters())


def test_a_batch_of_one_trains(make_task):
    batch = ImageBatch(torch.rand(1, 1, 12, 16), torch.zeros(1).long())
    assert make_task().loss(batch)["loss"].isfinite()


@pytest.mark.parametrize("model", ["stn_cnn", "stn_fcn", "plain_cnn", "plain_fcn"])
@pytest.mark.parametrize("distortion", ["r", "rts", "tc"])
def test_the_papers_networks_fit_every_canvas(build, model, distortion):
    task, _ = build(
        "experiment=stn", f"model={model}", f"data.distortion={distortion}", "data.train_size=10"
    )
    assert task(torch.rand(2, 1, *task.size)).logits.shape == (2, 10)


@pytest.mark.parametrize(
    "text", ["", "fold2 same3x2 pool3", "halve4 conv2x3 dense5", "shrink5 fold3"]
)
def test_a_stack_knows_its_own_width(text):
    stack = Stack(text, (2, 9, 14), True, "classifier")
    assert stack(torch.rand(3, 2, 9, 14)).shape == (3, stack.features)


def test_shrinking_averages():
    x = torch.rand(3, 2, 10, 25)
    found = Stack("shrink10", (2, 10, 25), False, "localiser")(x)
    torch.testing.assert_close(found, F.adaptive_avg_pool2d(x, (4, 10)).flatten(1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("conv8", "unknown layer 'conv8'. Choose from: convNxK"),
        ("dense8 pool2", "pool2 after a dense layer"),
        ("pool4 conv8x5", "only 3x4 pixels left for conv8x5. Use same8x5"),
    ],
)
def test_a_wrong_layer_is_explained(make_task, text, message):
    with pytest.raises(UserError, match=f"model.classifier has .*{message}"):
        make_task(classifier=text)


def test_a_small_view_of_a_large_image_misses_no_thin_line(make_task):
    images = torch.zeros(8, 1, 64, 64)
    images[range(8), 0, range(24, 32), 8:56] = 1
    ink = make_task(size=(64, 64), view=8)(images).views.sum((1, 2, 3, 4))
    torch.testing.assert_close(ink, torch.full((8,), 48 / 64), atol=0.02, rtol=0)
