"""Tables of labels, Hugging Face data sets and GTSRB; groups, near copies and streaming."""

import random
import shutil
import warnings
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torchvision.transforms.v2.functional import adjust_brightness

from scatterzoo.core.data import seeded
from scatterzoo.core.errors import UserError
from scatterzoo.data.images.base import ImageBatch
from scatterzoo.data.images.folder import ImageFolder
from scatterzoo.data.images.groups import deal_groups
from scatterzoo.data.images.gtsrb import Gtsrb
from scatterzoo.data.images.jitter import Jitter
from scatterzoo.data.images.roadside import _from_the_side, _mirror
from tests.support import ROOT

SPLITS = ("train", "val", "test")


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """Two classes of four objects, each in three frames that differ in light and noise."""
    folder, noise = tmp_path_factory.mktemp("sources") / "frames", np.random.default_rng(0)
    for label in ("00003", "00012"):
        (folder / label).mkdir(parents=True)
        for thing in range(4):
            pixels = noise.uniform(0, 180, (12, 12, 3))
            for frame in range(3):
                shot = pixels * (1 + frame / 6) + noise.uniform(0, 9, pixels.shape)
                Image.fromarray(np.uint8(shot)).save(folder / label / f"{thing:05}_{frame:05}.ppm")
    return folder


def whole(data, split):
    return data.batch(split, list(range(data.size(split))), seeded(0))


def assert_same(data, other, splits=SPLITS):
    assert data.model_metadata == other.model_metadata
    for split in splits:
        torch.testing.assert_close(whole(data, split)[:2], whole(other, split)[:2], atol=0, rtol=0)


def things(data, split):
    return {name.rpartition("_")[0] for name in whole(data, split).names}


def table(frames, header, row, name="labels.csv", encoding="utf-8"):
    files = sorted(frames.glob("*/*"))
    rows = [
        row.format(n=n, file=f.name, label=f.parent.name, thing=f.parent.name + f.name[:5])
        for n, f in enumerate(files)
    ]
    (frames.parent / name).write_text("\n".join([header, *rows]).lstrip(), encoding)
    return frames.parent / name


TABLES = {
    "usual": ("path,label", "frames/{label}/{file},{label}", {}),
    "row_numbers": (",photo,species", "{n},frames/{label}/{file},{label}", {}),
    "no_header": ("", "frames/{label}/{file},{label}", {}),
    "windows": ("Class ID;Width;File", r"{label};9;frames\{label}\{file}", {}),
    "elsewhere": ("path,label", "/home/me/frames/{label}/{file},{label}", {}),
    "named": ("a,b,c", "x.png,frames/{label}/{file},{label}", {"path": "b", "label": "c"}),
}


@pytest.mark.filterwarnings("ignore:.*near copy")
@pytest.mark.parametrize("form", TABLES)
def test_a_table_gives_what_its_folder_gives(frames, form):
    header, row, settings = TABLES[form]
    data = ImageFolder(train=table(frames, header, row), size=8, **settings)
    assert_same(data, ImageFolder(train=frames, size=8))


def test_what_was_read_of_a_table_is_noted(frames, tmp_path):
    rows = [
        "n,путь,класс",
        "0,00000_00000.ppm,1.0",
        "1,00000_00000.ppm,1",
        "2,00001_00000.ppm,нет\xa0 а",
    ]
    (file := tmp_path / "a.csv").write_text("\n".join([*rows, "3,00002_00000.ppm,"]), "cp1251")
    data = ImageFolder(train=file, root=frames / "00003", encoding="cp1251")
    assert data.model_metadata["classes"] == ["1", "нет а"]
    columns, blank, repeated = data.notes()
    assert columns.endswith("path: 'путь'; label: 'класс'; left out: 'n'.")
    assert "1 of 4 rows, which have no label" in blank and "repeat an image" in repeated


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("path,kind,site", "frames/{label}/{file},a,b", "Set data.label to one of 'kind', 'site'"),
        ("image,mask,label", "a.png,b.png,c", "Set data.path to one of 'image', 'mask'"),
        ("path,label", "{file},{label}", "line 2: there is no image .*Set data.root"),
        ("path,label", "frames/00003/{file},{label}", "line 14: .* and above in '00003'"),
        ("path,label", "frames/{label}/{file},", "has no labels in 'label'"),
    ],
    ids=["two_labels", "two_paths", "root", "two_classes", "blank"],
)
def test_an_unclear_table_names_the_setting(frames, header, row, message):
    with pytest.raises(UserError, match=message):
        ImageFolder(train=table(frames, header, row)).learn_metadata()


def test_an_index_that_repeats_is_no_label(frames):
    """As after pandas' concat."""
    file = table(frames, ",photo,species", "7,frames/{label}/{file},{label}")
    data = ImageFolder(train=file, size=8)
    assert data.model_metadata == ImageFolder(train=frames, size=8).model_metadata


@pytest.mark.parametrize("group", ["thing", "(.*)_", r"\d+/\d+"])
def test_a_group_stays_in_one_split(frames, group):
    file = table(frames, "path,label,thing", "frames/{label}/{file},{label},{thing}")
    data = ImageFolder(train=file if group == "thing" else frames, group=group, size=12)
    with warnings.catch_warnings(action="error"):
        found = [things(data, split) for split in SPLITS]
    assert list(map(len, found)) == [4, 2, 2] and len(set().union(*found)) == 8


def test_a_split_by_file_is_warned_of(frames):
    data = ImageFolder(train=frames, size=12)
    data.size("train")
    with pytest.warns(
        UserWarning, match=r"100% of the val .*(.{11})_\d+.ppm has .*\1_.*data.group"
    ):
        data.size("val")


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ("site", "no column .* does not match 00003/"),
        ("(", "no regular"),
        ("ppm", "too few groups"),
    ],
)
def test_a_wrong_group_is_explained(frames, group, message):
    with pytest.raises(UserError, match=message):
        ImageFolder(train=frames, group=group).size("val")


@pytest.mark.parametrize("seed", range(5))
def test_groups_of_mixed_classes_are_dealt_whole_and_near_their_share(seed):
    draw = random.Random(seed)
    groups = [str(draw.randrange(80)) for _ in range(800)] + ["0"]
    labels = [*draw.choices("abc", [6, 3, 1], k=800), "rare"]
    dealt = deal_groups(groups, labels, {"val": 0.1, "test": 0.2}, seed)
    assert len(set(zip(groups, dealt, strict=True))) == len(set(groups)) and dealt[-1] == "train"
    assert Counter(dealt) == pytest.approx({"train": 561, "val": 80, "test": 160}, abs=15)


def test_a_streamed_folder_gives_the_same_batches_from_workers(frames, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    settings = {"train": frames, "group": "(.*)_", "size": 10, "batch_size": 4}
    kept, streamed = ImageFolder(**settings), ImageFolder(**settings, max_gigabytes=3e-5)
    loaders = kept.train_dataloader(), streamed.train_dataloader()
    assert [loader.num_workers for loader in loaders] == [0, 1]
    assert "each batch reads its own" in streamed.notes()[-1]
    for ours, theirs in zip(*loaders, strict=True):
        assert torch.equal(ours.images, theirs.images) and ours.names == theirs.names


@pytest.mark.filterwarnings("ignore:.*near copy")
@pytest.mark.parametrize("form", ["saved", "parquet", "hub"])
def test_a_hugging_face_data_set_brings_its_columns_and_splits(frames, tmp_path, monkeypatch, form):
    files = sorted(frames.glob("*/*"))
    columns = {
        "img": [{"bytes": file.read_bytes(), "path": None} for file in files],
        "kind": [file.parent.name for file in files],
    }
    kinds = {"img": datasets.Image(), "kind": datasets.ClassLabel(names=["00012", "00003"])}
    rows = datasets.Dataset.from_dict(columns, datasets.Features(kinds))
    secret = datasets.Dataset.from_dict(columns | {"kind": [-1] * 24}, rows.features)
    splits = datasets.DatasetDict(train=rows, validation=rows, test=secret)
    if form == "saved":
        splits.save_to_disk(tmp_path)
        data = ImageFolder(train=tmp_path, size=8)
    elif form == "parquet":
        rows.to_parquet(file := tmp_path / "a.parquet")
        data = ImageFolder(train=file, val=file, size=8)
    else:
        monkeypatch.setattr(datasets, "load_dataset", lambda name, *_, **__: {"a/b": splits}[name])
        data = ImageFolder(train="a/b", size=8)
    assert [data.size(split) for split in SPLITS] == [22, 24, 2]
    assert_same(data, ImageFolder(train=frames, val=frames, size=8), ["val"])
    assert data.notes()[0] == "Columns of train. image: 'img'; label: 'kind'."


def gtsrb(**settings):
    return Gtsrb(
        group=yaml.safe_load((ROOT / "configs/data/gtsrb.yaml").read_bytes())["group"], **settings
    )


@pytest.mark.filterwarnings("ignore:.*near copy")
def test_gtsrb_comes_through_torchvision_or_whole(frames, tmp_path, monkeypatch):
    def unpack(url, download_root, md5):
        folder = Path(download_root)
        if "GT.zip" in url:
            (folder / "GT-final_test.csv").write_text(
                "Filename;Width;ClassId\n00001_00000.ppm;9;12"
            )
        elif "Test" in url:
            shutil.copytree(frames / "00012", folder / "GTSRB/Final_Test/Images")
        else:
            shutil.copytree(frames, folder / "GTSRB/Training")
            if failures:
                raise failures.pop()

    failures = [OSError("cut off")]
    monkeypatch.setattr("torchvision.datasets.gtsrb.download_and_extract_archive", unpack)
    data = gtsrb(data_dir=tmp_path / "a", size=8)
    with pytest.raises(UserError, match="could not download GTSRB .cut off"):
        data.size("train")
    assert not list(tmp_path.rglob("*.ppm"))
    assert data.model_metadata["classes"] == ["12", "3"]
    assert [data.size(split) for split in SPLITS] == [18, 6, 1]
    assert not things(data, "train") & things(data, "val")

    other = gtsrb(data_dir=tmp_path, whole=True, size=8)
    with pytest.raises(UserError, match="data.whole=true needs"):
        other.size("train")
    shutil.copytree(frames, tmp_path / "gtsrb/Train")
    shutil.copytree(frames / "00012", tmp_path / "gtsrb/Test")
    (tmp_path / "gtsrb/Test.csv").write_text("ClassId,Path\n12,/code/Test/00001_00000.ppm")
    assert_same(data, other)
    assert_same(data, gtsrb(train=frames, test=tmp_path / "gtsrb/Test.csv", size=8))


def test_roadside_changes_are_seeded_and_keep_to_training(frames):
    plain, changed = (gtsrb(train=frames, size=12, roadside=on) for on in (False, True))
    assert_same(plain, changed, ["val", "test"])
    assert_same(changed, changed, ["train"])
    before, after = whole(plain, "train"), whole(changed, "train")
    assert not torch.equal(before.images, after.images)
    assert after.images.min() >= 0 and after.images.max() <= 1
    assert torch.equal(before.labels, after.labels)
    plain.augmenting = changed.augmenting = False
    assert_same(plain, changed, ["train"])


def test_a_mirrored_sign_takes_the_class_that_it_now_shows():
    classes = ["13", "14", "33", "34", "38"]  # give way, stop, right, left, keep right
    images, labels = torch.rand(100, 3, 4, 4, generator=seeded(0)), torch.arange(100) % 5
    shown, new = _mirror(ImageBatch(images, labels, []), classes, seeded(0))
    flipped = (shown != images).flatten(1).any(1)
    assert torch.equal(shown[flipped], images[flipped].flip(-1))
    assert torch.equal(new[~flipped], labels[~flipped])
    pairs = {(classes[a], classes[b]) for a, b in zip(labels[flipped], new[flipped], strict=True)}
    assert pairs == {("13", "13"), ("33", "34"), ("34", "33")}  # "Keep left" is no class here.


def test_a_sign_seen_from_the_side_narrows_about_its_centre():
    images = torch.zeros(50, 1, 24, 32)
    images[..., 8:16, 8:24] = 1
    found = _from_the_side(images, seeded(0))
    torch.testing.assert_close(found, found.flip(2, 3), atol=1e-4, rtol=0)
    areas = found.sum((1, 2, 3)) / images[0].sum()
    assert 0.48 < areas.min() < 0.6 and 0.9 < areas.max() < 1.02


def test_colours_change_within_their_bounds_and_by_the_generator_alone():
    images, jitter = torch.rand(8, 3, 5, 5) / 2, Jitter(0, 0, 0, brightness=0.4)
    found = jitter(images, seeded(0))
    factors = (found.sum((1, 2, 3)) / images.sum((1, 2, 3))).tolist()
    assert 0.6 <= min(factors) < 0.9 and 1.1 < max(factors) <= 1.4
    torch.testing.assert_close(found[3], adjust_brightness(images[3], factors[3]))
    everything = Jitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1)
    for batch in (images, images[:3, :1]):
        assert torch.equal(everything(batch, seeded(1)), everything(batch, seeded(1)))
