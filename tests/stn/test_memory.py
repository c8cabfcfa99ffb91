"""Examples in memory, against the same images as a folder."""

import io
import pickle

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from scatterzoo.core.data import seeded
from scatterzoo.core.errors import UserError
from scatterzoo.data.images.folder import ImageFolder
from scatterzoo.models.stn.module import SpatialTransformerTask

SPLITS = ("train", "val", "test")
CLASSES = ["lying", "standing"]
BLANK = np.zeros((8, 8), np.uint8)
HELD_OUT = [
    f"With no data.{split}, 2 of the 12 training images are held out in its place."
    for split in ("val", "test")
]


@pytest.fixture(scope="module")
def folder(write_bars, tmp_path_factory):
    return write_bars(tmp_path_factory.mktemp("memory") / "bars", 6)


def in_memory(settings=(), **splits):
    data = ImageFolder(size=40, **dict(settings))
    data.examples_in_memory.update(splits)
    return data


def whole(data, split):
    return data.batch(split, list(range(data.size(split))), seeded(0))


def pairs(folder, convert):
    return [(convert(path), path.parent.name) for path in sorted(folder.glob("*/*"))]


def opened(path):
    return Image.open(io.BytesIO(path.read_bytes()))


def hugging_face(folder):
    paths, names = zip(*pairs(folder, str), strict=True)
    kinds = {"image": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES[::-1])}
    return datasets.Dataset.from_dict({"image": paths, "label": names}, datasets.Features(kinds))


FORMS = {
    "paths": lambda folder: pairs(folder, str),
    "pil": lambda folder: pairs(folder, opened),
    "arrays": lambda folder: pairs(folder, lambda path: np.array(opened(path))),
    "tensors": lambda folder: pairs(folder, lambda path: pil_to_tensor(opened(path))),
    "rows": lambda folder: [{"image": x, "label": y, "more": 1} for x, y in pairs(folder, opened)],
    "generator": lambda folder: (pair for pair in pairs(folder, opened)),
    "frame": lambda folder: pd.DataFrame(pairs(folder, str), columns=["image", "label"]),
    "table": lambda folder: pd.DataFrame(pairs(folder, str), columns=["File", "Class_ID"]),
    "torchvision": lambda folder: torchvision.datasets.ImageFolder(folder),
    "subset": lambda folder: Subset(torchvision.datasets.ImageFolder(folder, to_tensor), range(12)),
    "datasets": hugging_face,
    "datasets_torch": lambda folder: hugging_face(folder).with_format("torch"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_what_the_folder_gives(folder, form):
    data = in_memory(**{split: FORMS[form](folder) for split in SPLITS})
    assert data.model_metadata == {"classes": CLASSES, "channels": 3, "size": [20, 40]}
    assert data.size("train") == 12
    found = whole(data, "test")
    expected = whole(ImageFolder(train=folder, test=folder, size=40), "test")
    assert torch.equal(found.labels, expected.labels)
    torch.testing.assert_close(found.images, expected.images, atol=1e-3, rtol=0)


def test_paths_are_held_out_as_their_folder_is(folder):
    data, files = in_memory(train=pairs(folder, str)), ImageFolder(train=folder)
    assert [whole(data, s).names for s in SPLITS] == [whole(files, s).names for s in SPLITS]


def test_only_the_splits_that_are_not_given_are_held_out(folder):
    data = in_memory({"test": folder}, train=pairs(folder, opened))
    data = pickle.loads(pickle.dumps(data))
    train, val, test = (whole(data, split) for split in SPLITS)
    assert val.labels.tolist() == [0, 1] and len(test.labels) == 12
    assert sorted(train.names + val.names) == sorted(f"train[{i}]" for i in range(12))


def test_numbered_tensors_train_a_model():
    data = in_memory(train=TensorDataset(torch.rand(12, 1, 9, 9), torch.arange(12) % 3))
    assert data.model_metadata == {"classes": ["0", "1", "2"], "channels": 1, "size": [40, 40]}
    task = SpatialTransformerTask(**data.model_metadata)
    task.prepare(data)
    assert task.loss(whole(data, "train"))["loss"].item() == pytest.approx(np.log(3), abs=0.5)


def test_changed_numbers_do_not_take_torchvisions_names(folder):
    swapped = torchvision.datasets.ImageFolder(folder, target_transform=lambda label: 1 - label)
    assert in_memory(train=swapped).model_metadata["classes"] == ["0", "1"]


WRONG = {
    "no_label": (BLANK, "is array.*Give a pair"),
    "columns": ({"img": BLANK, "label": "a"}, "has the columns img, label. Rename"),
    "label": ((BLANK, float("nan")), "has the label nan. Give a class's name"),
    "swapped": (("a", BLANK), "has the label array"),
    "image": ((None, "a"), "must be a PIL image, an array or a tensor, got None"),
    "shape": ((np.zeros((8, 8, 4)), "a"), r"got \[8, 8, 4\]"),
    "normalised": ((torch.full((1, 8, 8), -2.0), "a"), "do not normalise"),
    "class": ((BLANK, "c"), "is in class 'c', which the model does not know"),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_bad_example_is_named(fault):
    example, message = WRONG[fault]
    data = in_memory(train=[(BLANK, "a"), (BLANK, "b")], val=[(BLANK, "a"), example])
    with pytest.raises(UserError, match=rf"(?s)^val\[1\].*{message}"):
        data.size("val")


def test_unusable_collections_are_explained(folder):
    unlabelled = hugging_face(folder).map(lambda row: {"label": -1})
    for examples, message in (
        ([], "train has no examples"),
        ([(BLANK, "a")] * 3, "train has one class, 'a'"),
        (unlabelled, r"train\[0\] has the label -1, but the data set names classes 0 to 1"),
    ):
        with pytest.raises(UserError, match=message):
            in_memory(train=examples).learn_metadata()


def test_a_damaged_image_stops_the_run_or_is_skipped(folder):
    def examples():
        cut = Image.open(io.BytesIO((folder / "lying" / "2.bmp").read_bytes()[:200]))
        return {"train": pairs(folder, str), "val": [(BLANK, "lying"), (cut, "lying")]}

    with pytest.raises(UserError, match=r"Cannot read val\[1\] .*truncated"):
        in_memory(**examples()).size("val")
    assert in_memory({"skip_unreadable": True}, **examples()).size("val") == 1


def test_rows_are_read_by_their_only_image_column_and_from_the_root(folder):
    rows = [{"file": f"{y}/{x}", "class": y, "n": 1} for x, y in pairs(folder, lambda p: p.name)]
    data = in_memory({"root": folder}, train=rows)
    assert whole(data, "val").names == whole(ImageFolder(train=folder), "val").names
    columns = "Columns of train. image: 'file'; label: 'class'; left out: 'n'."
    assert data.notes() == [columns, *HELD_OUT]
    with pytest.raises(UserError, match="has the columns photo, mask, label.*data.path"):
        in_memory(train=[{"photo": BLANK, "mask": BLANK, "label": "a"}]).learn_metadata()


def test_a_limit_below_one_batch_streams(folder):
    kept, streamed = (in_memory({"max_gigabytes": n}, train=pairs(folder, str)) for n in (8, 1e-6))
    assert torch.equal(whole(streamed, "train").images, whole(kept, "train").images)
    assert "streamed" in streamed.notes()[-1] and kept.notes() == HELD_OUT


def noise(things, label):
    """Rows of two copies of each thing."""
    return [
        {"image": torch.rand(9, 9, generator=seeded(thing)), "label": label, "thing": thing, "n": n}
        for thing in things
        for n in (2 * thing, 2 * thing + 1)
    ]


def test_a_class_that_no_group_can_test_is_named():
    data = in_memory({"group": "thing"}, train=noise(range(4), "a") + noise([4, 5], "b"))
    assert [data.size(split) for split in SPLITS] == [6, 4, 2]
    _, groups, absent, val, test = data.notes()
    assert "data.val, 4 of the 12 training images" in val and "data.test, 2 of the 12" in test
    assert groups == "data.group makes 6 groups, such as '0': 3 for train, 2 for val, 1 for test"
    assert absent.startswith("test/error leaves out") and absent.endswith(": b")


def test_the_advice_on_near_copies_is_one_that_can_work():
    rows = noise(range(4), "a") + noise(range(4, 8), "b")
    for data, advice in (
        (in_memory(train=rows, val=rows), "take the copies out of training"),
        (in_memory({"group": "n"}, train=rows), "data.group=n puts them in different groups"),
    ):
        data.size("train")
        with pytest.warns(UserWarning, match=advice):
            data.size("val")
