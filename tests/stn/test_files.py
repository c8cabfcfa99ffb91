import csv
import dataclasses
import io
import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import scatterzoo
from scatterzoo import layers
from scatterzoo.core.data import seeded
from scatterzoo.core.errors import UserError
from scatterzoo.data.images.pixels import fit
from scatterzoo.data.images.reading import UnreadableImage, read_images
from tests.support import metrics_of, own_trainer

# Dark ink on white, with no symmetry.
INK = np.full((24, 40), 255, np.uint8)
INK[:16, 8:16] = INK[8:16, 16:32] = 0


def read(path, longest=100):
    return next(read_images([path], longest, 1, "the_limit"))


def turned(orientation, undo):
    def save(path):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(INK).transpose(undo).save(path, exif=exif)

    return save


def transparent(mode):
    """Black everywhere, with the drawing only in the alpha channel."""
    return Image.fromarray(np.dstack([0 * INK, 255 - INK])).convert(mode).save


def keyed(path):
    image = Image.fromarray(INK // 255)
    image.putpalette([0, 0, 0, 0, 200, 0])
    image.save(path, transparency=1)


WAYS = {
    "grey.png": Image.fromarray(INK).save,
    "colour.jpg": Image.fromarray(INK).convert("RGB").save,
    "cmyk.jpg": Image.fromarray(INK).convert("CMYK").save,
    "bits.png": Image.fromarray(INK).convert("1").save,
    "palette.gif": Image.fromarray(INK).convert("P").save,
    "deep.png": Image.fromarray(INK.astype(np.uint16) * 257).save,
    "deep.tif": Image.fromarray((INK.astype(np.uint16) * 257).astype(">u2")).save,
    "deep.pgm": Image.fromarray(INK.astype(np.uint16) * 257).save,
    "float.tif": Image.fromarray(INK.astype(np.float32) / 255).save,
    "alpha.png": transparent("RGBA"),
    "grey-alpha.png": transparent("LA"),
    "keyed.png": keyed,
    "left.jpg": turned(6, Image.Transpose.ROTATE_90),
    "right.png": turned(8, Image.Transpose.ROTATE_270),
    "left.tif": turned(6, Image.Transpose.ROTATE_90),
    "mirrored.jpg": turned(2, Image.Transpose.FLIP_LEFT_RIGHT),
}


@pytest.mark.parametrize("name", WAYS)
def test_a_picture_reads_the_same_however_it_was_saved(tmp_path, name):
    WAYS[name](tmp_path / name)
    picture = read(tmp_path / name)
    assert picture.size == (24, 40)
    grey = fit(picture.pixels, 1, (24, 40))[0][0]
    torch.testing.assert_close(grey, torch.tensor(INK) / 255, atol=0.03, rtol=0)
    small = read(tmp_path / name, longest=5)
    assert small.size == (24, 40) and small.pixels.shape[1:] == (3, 5)


def test_sixteen_bits_keep_their_shades(tmp_path):
    Image.fromarray(np.array([[0, 1, 300, 65535]], np.uint16)).save(tmp_path / "a.png")
    assert (read(tmp_path / "a.png").pixels * 65535).round().tolist() == [[[0, 1, 300, 65535]]]


def test_white_ink_on_transparency_stays_visible(tmp_path):
    Image.fromarray(np.dstack([255 + 0 * INK, 255 - INK])).save(tmp_path / "a.png")
    torch.testing.assert_close(read(tmp_path / "a.png").pixels[0], 1 - torch.tensor(INK) / 255)


def test_what_cannot_be_read_is_named_with_its_reason(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (50, 50), np.uint8)).save(
        tmp_path / "cut.png"
    )
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:999])
    (tmp_path / "empty.jpg").touch()
    Image.new("1", (2000, 1000)).save(tmp_path / "big.png")
    Image.fromarray(np.full((2, 2), 7, np.float32)).save(tmp_path / "depth.tif")
    limit = Image.MAX_IMAGE_PIXELS
    for name, reason in {
        "cut.png": "truncated",
        "empty.jpg": "not an image",
        "big.png": "2 megapixels is above the_limit=1",
        "depth.tif": "from 7 to 7",
        "gone.png": "No such file",
    }.items():
        problem = read(tmp_path / name)
        assert (
            isinstance(problem, UnreadableImage) and name in str(problem) and reason in str(problem)
        )
    assert limit == Image.MAX_IMAGE_PIXELS


def test_fitting_keeps_the_shape_and_pads_with_the_background():
    image = torch.full((1, 10, 40), 0.8)
    image[:, 2:8, 20:26] = 0
    canvas, placement = fit(image, 3, (20, 20))
    assert placement == (7, 0, 5, 20) and canvas.shape == (3, 20, 20)
    torch.testing.assert_close(canvas[:, :7], torch.full((3, 7, 20), 0.8))
    assert (canvas[0] < 0.4).nonzero().tolist() == [
        [r, c] for r in (8, 9, 10) for c in (10, 11, 12)
    ]


def names(data, split):
    return data.batch(split, list(range(data.size(split))), seeded(0)).names


@pytest.fixture
def bars(write_bars, tmp_path):
    return write_bars(tmp_path / "my bars")


@pytest.fixture
def folder_data(build, bars):
    return lambda *words: build(
        "experiment=stn_images", f"data.train={bars}", "data.size=16", *words
    )[1]


def test_a_folder_is_split_class_by_class_and_by_the_data_seed_alone(folder_data):
    data = folder_data()
    assert data.model_metadata == {"classes": ["lying", "standing"], "channels": 3, "size": [8, 16]}
    splits = [names(data, split) for split in ("train", "val", "test")]
    assert [len(split) for split in splits] == [20, 2, 2] and len(set().union(*splits)) == 24
    assert data.batch("test", [0, 1], seeded(0)).labels.tolist() == [0, 1]
    assert names(folder_data("seed=3"), "test") == splits[2]
    assert names(folder_data("data.seed=3"), "train") != splits[0]


def test_the_held_out_files_are_those_of_the_first_release(folder_data):
    data = folder_data()
    held_out = [[Path(name).name for name in names(data, split)] for split in ("val", "test")]
    assert held_out == [["11.bmp", "8.bmp"], ["1.JPG", "5.bmp"]]


def test_jitter_fills_with_the_background(folder_data):
    data = folder_data("data.jitter.degrees=90", "data.jitter.mirror=true", "data.size=[32,32]")
    data.jitter = dataclasses.replace(data.jitter, brightness=0, contrast=0, saturation=0)
    first, second = (data.batch("train", list(range(20)), seeded(s)).images for s in (0, 1))
    assert not torch.equal(first, second)
    torch.testing.assert_close(first[:, :, 0, 0], torch.full((20, 3), 0.9), atol=0.03, rtol=0)


def test_clutter_in_a_folder_is_left_out_and_noted(folder_data, bars):
    for name in (
        ".DS_Store",
        "lying/._0.png",
        "lying/Thumbs.db",
        "__MACOSX/a.png",
        "lying/notes.txt",
    ):
        (bars / name).parent.mkdir(exist_ok=True)
        (bars / name).write_text("x")
    shutil.copytree(bars / "standing", bars / unicodedata.normalize("NFD", "é") / "deeper")
    data = folder_data()
    assert data.model_metadata["classes"] == ["lying", "standing", "é"]
    clutter, _val, _test = data.notes()
    assert clutter.endswith("notes.txt")


def test_a_damaged_training_image_stops_the_run_or_is_skipped(
    folder_data, bars, write_bars, tmp_path
):
    (bars / "lying" / "0.png").write_text("x")
    held_out = [f"data.{split}={write_bars(tmp_path / split, 1)}" for split in ("val", "test")]
    with pytest.raises(UserError, match="0.png .*data.skip_unreadable=true"):
        folder_data(*held_out)
    data = folder_data(*held_out, "data.skip_unreadable=true")
    assert data.size("train") == 23 and "0.png" in data.notes()[0]


def test_wrong_folders_are_explained(build, folder_data, bars, write_bars, tmp_path):
    for folder, message in {
        bars / "lying": "no images in folders",
        bars / "missing": "does not exist",
        write_bars(tmp_path / "one", 3, ["only"]): "has one class",
        write_bars(tmp_path / "split", 1, ["train", "test"]): "holds splits, not classes",
    }.items():
        with pytest.raises(UserError, match=message):
            build("experiment=stn_images", f"data.train={folder}")
    with pytest.raises(UserError, match="class 'lyng', which the model does not know.*lying"):
        folder_data(f"data.test={write_bars(tmp_path / 'typo', 1, ['lyng'])}").size("test")
    with pytest.raises(UserError, match="above data.max_gigabytes=8"):
        folder_data("data.size=100000", "model.transform=none")


@pytest.fixture(scope="module")
def trained(train, write_bars, tmp_path_factory):
    folder = write_bars(tmp_path_factory.mktemp("images") / "bars", 20, ["lying", "=$x^{<b>"])
    small = ["data.size=32", "model.view=16", "data.batch_size=16", "trainer.precision=32-true"]
    steps = ["trainer.max_steps=50", "trainer.val_check_interval=25"]
    return train("experiment=stn_images", f"data.train={folder}", *small, *steps), folder


def test_a_folder_is_learnt_and_reported(trained):
    assert metrics_of(trained[0])["test/error"] == 0
    report = (trained[0] / "report.html").read_text("utf-8")
    assert "The sampled region during training" in report and "^{<b>" not in report
    assert "Confusion matrix in the test" in report


def test_the_report_shows_the_most_confident_mistakes(make_task, folder_data):
    data = folder_data("data.test_share=0.2")
    task = make_task(**data.model_metadata)
    task.network.head.bias.data[0] = 3  # It takes each for lying.
    own_trainer().test(task, datamodule=data, verbose=False)
    batch = data.batch("test", [0, 1, 2, 3], seeded(0))
    with task.evaluating():
        (axes,) = task.figures(batch, [])["The most confident mistakes in the test"].axes
        order = 2 + task(batch.images[2:]).logits.softmax(1)[:, 0].argsort(descending=True)
    files = [f"standing/\n{Path(batch.names[i]).name}" for i in order]
    assert [text.get_text() for text in axes.texts[1::2]] == files
    first = torch.tensor(axes.images[0].get_array()[:, 2:18]).permute(2, 0, 1)
    torch.testing.assert_close(first, batch.images[order[0]])


def test_evaluate_takes_another_folder(trained, command, write_bars, tmp_path):
    folder = write_bars(tmp_path / "new", 3, ["lying"])
    words = ["data=image_folder", f"data.test={folder}", f"run_dir={tmp_path}", "trainer=cpu"]
    command("evaluate", f"weights={trained[0]}", *words)
    rows = [
        json.loads(line) for line in (tmp_path / "examples.jsonl").read_text("utf-8").splitlines()
    ]
    assert [(row["file"][-5:], row["prediction"]) for row in rows] == [
        (name, "lying") for name in ("0.png", "1.JPG", "2.bmp")
    ]


def test_predict_goes_on_past_a_damaged_file_and_names_it(trained, command, tmp_path):
    folder = shutil.copytree(trained[1], tmp_path / "in")
    (folder / "broken.png").write_text("x")
    words = [
        f"input={folder}",
        f"output={tmp_path / 'out.csv'}",
        f"straightened={tmp_path / 'views'}",
    ]
    with pytest.raises(UserError, match="Classified 40 of 41 images. Cannot read .*broken.png"):
        command("predict", f"weights={trained[0]}", *words)
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text("utf-8"))))
    assert len(rows) == len(list((tmp_path / "views").glob("*/*.view.png"))) == 40
    assert {row["class"] for row in rows} == {"lying", "'=$x^{<b>"}
    assert sum(row["file"].startswith(row["class"]) for row in rows) >= 38
    assert np.shape(json.loads(rows[0]["matrix"])) == (3, 3)


def test_files_standard_input_and_memory_agree(trained, command, monkeypatch):
    path, model = trained[1] / "lying" / "0.png", scatterzoo.load(trained[0])
    from_file = command("predict", f"weights={trained[0]}", f"input={path}")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    assert command("predict", f"weights={trained[0]}", "input=-") == from_file.replace(
        "0.png", "stdin"
    )
    row = next(csv.DictReader(io.StringIO(from_file)))
    with Image.open(path) as image:
        array = np.array(image)
        inputs = [image, array, array / 255, torch.tensor(array).permute(2, 0, 1)]
        for prediction in model.predict(inputs):
            assert prediction.label == row["class"]
            assert prediction.confidence == pytest.approx(float(row["confidence"]), abs=0.02)


def test_the_transform_is_in_the_pixels_of_the_users_image(make_task):
    task = make_task(size=(16, 16), view=8, zoom=4)
    rows, columns = torch.meshgrid(torch.arange(100.0), torch.arange(200.0), indexing="ij")
    ramp = (rows + columns)[None] / 300
    (prediction,) = task.predict([ramp])
    # The view is the middle 50x50, in pixels 6.25 wide.
    expected = torch.tensor([49.5, 99.5]) + 21.875 * torch.tensor(
        [[-1, -1], [-1, 1], [1, 1], [1, -1]]
    )
    torch.testing.assert_close(prediction.corners[0], expected)
    again = layers.warp_projective(ramp[None], prediction.matrix, 8)
    torch.testing.assert_close(again, prediction.views, atol=2e-3, rtol=0)


def test_straightened_images_keep_colour_and_resolution(make_task, tmp_path):
    task = make_task(size=(16, 16), view=8)
    task.network.transformers[0].regressors[0].bias.data[0] = torch.tensor([-2.0, 0, 0, 0, -2, 0])
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[:32, :32, 0] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    task.predict_file(str(tmp_path / "a.png"), str(tmp_path / "a.jsonl"), straightened=tmp_path)
    with Image.open(tmp_path / "a.png.view.png") as view:
        assert view.size == (56, 56)
        assert (view.getpixel((5, 5)), view.getpixel((50, 50))) == ((0, 0, 0), (255, 0, 0))


def test_the_opposite_background_suggests_inverting(make_task):
    task = make_task()
    task.usual_background.zero_()
    with pytest.warns(UserWarning, match="trained on dark backgrounds.*invert=true"):
        task.predict(INK)
    inverted, plain = task.predict(INK, invert=True)[0], task.predict(255 - INK)[0]
    torch.testing.assert_close(inverted.probabilities, plain.probabilities)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("a.png", "Cannot read a.png"),
        (".", "is a folder.*predict_file"),
        (np.zeros((9, 9, 3)), "one image or several"),
        ([np.zeros((5, 9, 9))], r"C one of \[1, 3\], got \[5, 9, 9\]"),
        ([np.full((9, 9), 200.0)], "from 0 to 1, got 200"),
        ([np.full((9, 9), np.nan)], "from 0 to 1, got nan"),
    ],
    ids=["missing", "folder", "ambiguous", "channels", "range", "nan"],
)
def test_wrong_values_are_explained(make_task, inputs, message):
    with pytest.raises(UserError, match=message):
        make_task().predict(inputs)


def test_predict_takes_paths_as_training_does(make_task, tmp_path):
    task, file = make_task(), tmp_path / "a.png"
    Image.fromarray(INK).save(file)
    (expected,) = task.predict([Image.fromarray(INK)])
    for inputs in (file, str(file), [str(file)], tmp_path.glob("*.png")):
        (found,) = task.predict(inputs)
        assert torch.equal(found.probabilities, expected.probabilities)
        assert torch.equal(found.coords, expected.coords)
