"""torchvision v2 is the oracle for fixed parameters and for distributions, and DETR for a whole model."""

import numpy as np
import PIL.Image
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tensoryard.image import Canvas, Edit
from tests.samples import chw, images, picture
from tests.support import sample_data
from tests.transforms.scenes import SCHEMA, scene, written
from tests.transforms.support import load

pytestmark = pytest.mark.peers
v2 = pytest.importorskip("torchvision.transforms.v2")
tv = pytest.importorskip("torchvision.tv_tensors")
DRAWS = 1000


@pytest.fixture(scope="module")
def table():
    return written(SCHEMA | {"keypoints": ty.Keypoints()}, [scene(1, 4)])


def theirs(record):
    size = record["mask"].shape
    return {
        "image": tv.Image(record["image"]),
        "boxes": tv.BoundingBoxes(record["boxes"], format="XYXY", canvas_size=size),
        "keypoints": tv.KeyPoints(record["keypoints"][..., :2], canvas_size=size),
        "instances": tv.Mask(record["instances"].byte()),
        "labels": record["labels"],
    }


def assert_alike(ours, expected, blur=0.0):
    """`blur` is the share of the masks' pixels that may differ, on edges."""
    kept = (expected["boxes"][:, 2:] > expected["boxes"][:, :2]).all(1)
    expected = {name: value if name == "image" else value[kept] for name, value in expected.items()}
    assert ours["labels"].tolist() == expected["labels"].tolist()
    assert torch.allclose(ours["boxes"], expected["boxes"], atol=0.01)
    visible = ours["keypoints"][..., 2] > 0
    assert torch.allclose(ours["keypoints"][..., :2][visible], expected["keypoints"][visible], atol=0.01)
    limits = torch.tensor(ours["mask"].shape[::-1])
    assert (visible == ((expected["keypoints"] >= 0) & (expected["keypoints"] < limits)).all(2)).all()
    assert (ours["instances"] != expected["instances"]).sum() <= blur * ours["instances"].sum()
    assert (ours["image"].float() - expected["image"]).abs().mean() < 1.5


@pytest.mark.parametrize(
    ("call", "blur"),
    [
        ("RandomHorizontalFlip(1)", 0),
        ("RandomVerticalFlip(1)", 0),
        ("CenterCrop((30, 44))", 0),
        ("CenterCrop((120, 121))", 0),  # With odd padding, torchvision's boxes miss its image by a pixel.
        ("Resize(150, max_size=160)", 0.1),
        ("Resize((50, 120))", 0.1),
        ("RandomShortestSize(100, 130)", 0.1),
        ("ScaleJitter((120, 120), (1.1, 1.1))", 0.1),
        ("RandomRotation((30, 30))", 0.01),
        ("RandomAffine((-20, -20), None, (1.3, 1.3), (10, 10, 5, 5))", 0.01),
    ],
)
def test_fixed_parameters_give_torchvisions_annotations(table, call, blur):
    batch = load(table, [eval(call, dict(vars(T)))])
    expected = eval(call, dict(vars(v2)))(theirs(table[0]))
    assert_alike({name: column[0] for name, column in batch.items()}, expected, blur)


def drawn(table, step, count=DRAWS):
    return load(table, {"image": [step], "matrix": T.MatrixOf("image")}, count)


def corners_under(matrices, size):
    corners = torch.tensor([[0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1.0]]) * torch.tensor(
        [size[1] - 1, size[0] - 1, 1]
    )
    moved = corners @ matrices.mT
    return moved[..., :2] / moved[..., 2:]


def crops_of(batch):
    """Rows of left, top, width and height."""
    sizes = torch.tensor([mask.shape[::-1] for mask in batch["mask"]])
    return torch.cat([-batch["matrix"][:, :2, 2].long(), sizes], 1)


@pytest.mark.parametrize("name", ["RandomIoUCrop", "RandomZoomOut", "RandomPerspective"])
def test_what_was_drawn_gives_torchvisions_annotations(table, name):
    batch, sample = drawn(table, getattr(T, name)(), 12), theirs(table[0])
    step, size = getattr(v2, name)(), sample["image"].shape[1:]
    start = corners_under(torch.eye(3), size).tolist()
    for row, (left, top, width, height) in enumerate(crops_of(batch).tolist()):
        centres = sample["boxes"].reshape(-1, 2, 2).mean(1) - torch.tensor([left, top])
        within = ((centres > 0) & (centres < torch.tensor([width, height]))).all(1)
        end = corners_under(batch["matrix"][row], size).round().tolist()
        parameters = {
            "RandomIoUCrop": {
                "left": left,
                "top": top,
                "width": width,
                "height": height,
                "is_within_crop_area": within,
            },
            "RandomZoomOut": {"padding": [-left, -top, width - size[1] + left, height - size[0] + top]},
            "RandomPerspective": {
                "coefficients": v2.functional._geometry._get_perspective_coeffs(start, end)
            },
        }[name]
        expected = {
            key: value if key == "labels" else step.transform(value, parameters)
            for key, value in sample.items()
        }
        assert_alike({key: column[row] for key, column in batch.items()}, expected, 0.01)


def assert_distributed_alike(ours, expected):
    """Kolmogorov and Smirnov's test on each column, at a level of about 1 in 2,000."""
    for first, second in zip(np.asarray(ours, float).T, np.asarray(expected, float).T, strict=True):
        points = np.concatenate([first, second])
        shares = [np.searchsorted(np.sort(each), points, "right") / len(each) for each in (first, second)]
        assert abs(shares[0] - shares[1]).max() < 2 * np.sqrt(2 / DRAWS)


def parameters_of(step, table):
    torch.manual_seed(0)
    sample = theirs(table[0])
    return [step.make_params([sample["image"], sample["boxes"]]) for _ in range(DRAWS)]


@pytest.mark.parametrize(
    "options", [{}, {"sampler_options": [0.2, 0.5], "trials": 3, "min_aspect_ratio": 1.0}]
)
def test_iou_crops_are_distributed_as_torchvisions(table, options):
    batch, (height, width) = drawn(table, T.RandomIoUCrop(**options)), table[0]["mask"].shape
    expected = [
        [*(each[key] for key in ("left", "top", "width", "height")), each["is_within_crop_area"].sum()]
        if each
        else [0, 0, width, height, 4]
        for each in parameters_of(v2.RandomIoUCrop(**options), table)
    ]
    assert_distributed_alike(np.c_[crops_of(batch), list(map(len, batch["boxes"]))], expected)


def test_zooms_and_perspectives_are_distributed_as_torchvisions(table):
    size, table = table[0]["mask"].shape, table.drop(["instances"])
    crops = crops_of(drawn(table, T.RandomZoomOut(p=1))).numpy()
    paddings = [each["padding"] for each in parameters_of(v2.RandomZoomOut(), written(SCHEMA, [scene(1, 4)]))]
    assert_distributed_alike(np.c_[-crops[:, :2], crops[:, 2:] + crops[:, :2] - size[::-1]], paddings)

    expected = parameters_of(v2.RandomPerspective(), written(SCHEMA, [scene(1, 4)]))
    expected = torch.tensor([[*each["coefficients"], 1] for each in expected]).view(-1, 3, 3).inverse()
    ours = drawn(table, T.RandomPerspective(p=1))["matrix"]
    assert_distributed_alike(*(corners_under(each, size).round().flatten(1) for each in (ours, expected)))


def test_photometric_distortions_are_torchvisions(monkeypatch):
    edits, edit, pixels = [], Canvas.edit, picture(12, 12)
    step = T.RandomPhotometricDistort()
    monkeypatch.setattr(Canvas, "edit", lambda canvas, *given: edits.append(given) or edit(canvas, *given))
    ours = load(images([pixels]), [step], DRAWS)["image"]
    assert [set(kinds) - {Edit.NONE} for kinds, _ in edits] == [
        {Edit[name]} for name in ("BRIGHTNESS", "CONTRAST", "SATURATION", "HUE", "CONTRAST", "PERMUTE")
    ]
    torch.manual_seed(0)
    expected = [v2.RandomPhotometricDistort()(chw(pixels)) for _ in range(DRAWS)]

    def features(results):
        results = torch.stack(list(results)).float()
        return torch.cat([results.mean((2, 3)), results.std((2, 3)), results[:, :, 0, 0]], 1)

    assert_distributed_alike(features(ours), features(expected))


def test_hsv_gains_are_opencvs(monkeypatch):
    cv2 = pytest.importorskip("cv2")
    edits, edit, pixels, step = [], Canvas.edit, picture(), T.RandomHSV()
    monkeypatch.setattr(Canvas, "edit", lambda canvas, *given: edits.append(given) or edit(canvas, *given))
    ours, ((_, gains),) = load(images([pixels]), [step], DRAWS)["image"], edits
    assert_distributed_alike(
        gains, np.random.default_rng(0).uniform(-1, 1, (DRAWS, 3)) * (0.015, 0.7, 0.4) + (0, 1, 1)
    )
    for image, (hue, saturation, value) in zip(ours[:20], gains):
        hsv = cv2.cvtColor(pixels / np.float32(255), cv2.COLOR_RGB2HSV) * (1, saturation, value) + (
            360 * hue,
            0,
            0,
        )
        hsv = np.dstack([hsv[..., 0] % 360, hsv[..., 1:].clip(0, 1)]).astype(np.float32)
        assert (image - 255 * chw(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))).abs().mean() < 1.5


def test_detr_finds_what_it_finds_through_its_own_processor():
    transformers = pytest.importorskip("transformers")
    name, files = "facebook/detr-resnet-50", sorted(sample_data("photos").glob("n0210*/*"))[:2]
    try:
        model = transformers.DetrForObjectDetection.from_pretrained(name, local_files_only=True).eval()
    except OSError:
        pytest.skip(f"needs {name} in Hugging Face's cache")
    size = {"shortest_edge": 320, "longest_edge": 533}
    processor = transformers.AutoImageProcessor.from_pretrained(name, local_files_only=True, size=size)
    steps = [
        T.Resize(320, max_size=533),
        T.Normalize(processor.image_mean, processor.image_std),
        T.Pad(mask="mask"),
    ]
    batch = load(images(files), {"image": steps, "size": T.SizeOf("image")})
    photos = [PIL.Image.open(file).convert("RGB") for file in files]
    with torch.inference_mode():
        found = processor.post_process_object_detection(
            model(batch["image"], batch["mask"]), 0.9, batch["size"]
        )
        outputs = model(**processor(photos, return_tensors="pt"))
    expected = processor.post_process_object_detection(outputs, 0.9, [photo.size[::-1] for photo in photos])
    for ours, its in zip(found, expected, strict=True):
        assert ours["labels"].tolist() == its["labels"].tolist() != []
        assert (ours["boxes"] - its["boxes"]).abs().max() < 2
