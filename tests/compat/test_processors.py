"""`compat.transformers.convert`, against each processor's own output."""

import io
from types import SimpleNamespace
from typing import TypedDict

import numpy as np
import PIL.Image
import pytest
import torch

import tensoryard as ty
from tensoryard import transforms as T
from tests.samples import encoded, images, picture, same, table_of
from tests.transforms.support import load
from tests.videos import scenes, video_file

pytestmark = pytest.mark.peers
pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")
convert = pytest.importorskip("tensoryard.compat.transformers").convert

SIZES = [(48, 64), (333, 251), (42, 70), (98, 98), (17, 400), (241, 224)]
PICTURES = [picture(*size, seed) for seed, size in enumerate(SIZES)]
EDGES = {"shortest_edge": 98, "longest_edge": 150}
CASES = [
    ("CLIP", {}),
    ("CLIP", {"size": {"shortest_edge": 37}, "crop_size": {"height": 30, "width": 36}, "resample": 1}),
    ("ViT", {}),
    ("ViT", {"do_normalize": False, "size": {"height": 20, "width": 30}}),
    ("ViT", {"rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 1.0}),
    ("ViT", {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 60, 60]}),
    ("ViT", {"do_rescale": False, "do_normalize": False}),
    ("Siglip", {}),
    ("Siglip2", {}),
    ("Siglip2", {"patch_size": 14, "max_num_patches": 50}),
    ("Qwen2VL", {}),
    ("Qwen2VL", {"min_pixels": 100**2, "max_pixels": 180**2}),
    ("Qwen2VL", {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}),  # Qwen3-VL's.
    ("Detr", {"size": EDGES}),
    ("Detr", {"size": {"height": 40, "width": 50}, "do_pad": False}),
]


def made(family, backend="", **options):
    return getattr(transformers, f"{family}ImageProcessor{backend}")(**options)


def assert_as_the_processor(batch, expected):
    assert set(batch) == set(expected)
    for key, theirs in expected.items():
        assert (batch[key].shape, batch[key].dtype) == (theirs.shape, theirs.dtype), key
        if key == "pixel_values":
            level = float(theirs.max() - theirs.min()) / 255
            errors = (batch[key].float() - theirs).abs() / level
            assert errors.max() <= 3.5 and errors.mean() < 0.3
        else:
            assert same(batch[key], theirs), key


@pytest.mark.parametrize("backend", ["", "Pil"])
@pytest.mark.parametrize(("family", "options"), CASES)
def test_a_batch_is_the_processors(family, options, backend):
    processor = made(family, backend, **options)
    batch = load(images(PICTURES), convert(processor))
    assert_as_the_processor(batch, processor(PICTURES, return_tensors="pt"))


@pytest.mark.parametrize(
    ("family", "options"),
    [("Qwen2VL", {"max_pixels": 10_000}), ("Siglip2", {"max_num_patches": 30}), ("Detr", {"size": EDGES})],
)
def test_sizes_are_rounded_as_the_processor_rounds_them(family, options):
    pictures = [
        np.zeros((*size, 3), np.uint8) for size in np.random.default_rng(0).integers(5, 200, (150, 2))
    ]
    processor = made(family, **options)
    batch, expected = load(images(pictures), convert(processor)), processor(pictures, return_tensors="pt")
    assert all(same(batch[key], expected[key]) for key in expected if key != "pixel_values")


@pytest.mark.parametrize(
    ("family", "options"), [("CLIP", {}), ("Qwen2VL", {}), ("Siglip2", {}), ("Detr", {"size": EDGES})]
)
def test_the_images_of_all_records_are_joined_after_map(family, options):
    lists, processor = [PICTURES[:2], [], None, PICTURES[2:3]], made(family, **options)
    table = table_of({"image": ty.Optional(ty.ListOf(ty.Image()))}, [lists])
    batch = load(
        table, convert(processor), map=lambda record, rng: record | {"count": len(record["image"] or ())}
    )
    assert batch.pop("count").tolist() == [2, 0, 0, 1]
    expected = processor(PICTURES[:3], return_tensors="pt")
    assert_as_the_processor(batch, expected)
    assert dict(load(table.select([1, 2]), convert(processor))) == dict.fromkeys(expected)


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_limits_that_are_set_on_qwens_processor_later_count():
    processor = made("Qwen2VL")
    processor.min_pixels, processor.max_pixels = 784, 7840
    assert_as_the_processor(
        load(images(PICTURES), convert(processor)), processor(PICTURES, return_tensors="pt")
    )


@pytest.mark.parametrize("family", ["CLIP", "Qwen2VL"])
def test_transparent_pixels_are_blended_on_white(family):
    pixels, processor = np.dstack([PICTURES[3], PICTURES[3][::-1, :, 0]]), made(family)
    files = [encoded(pixels, "PNG"), encoded(pixels, "WEBP", lossless=True)]
    expected = processor([PIL.Image.open(io.BytesIO(file)) for file in files], return_tensors="pt")
    assert_as_the_processor(load(images(files), [T.RandomHorizontalFlip(0), convert(processor)]), expected)


def test_videomae_takes_a_list_of_frames():
    clips, processor = [[picture(40, 51, seed) for seed in (1, 2)], [PICTURES[1]] * 2], made("VideoMAE")
    schema = {"image": ty.ListOf(ty.Image())}
    batch = load(table_of(schema, [clips]), convert(processor))
    assert_as_the_processor(batch, processor(clips, return_tensors="pt"))
    with pytest.raises(ValueError, match="record 0 has 2, and record 1 has 1"):
        load(table_of(schema, [[clips[0], clips[1][:1]]]), convert(processor))


def test_videomae_takes_a_clip():
    table, processor = table_of({"image": ty.Video()}, [[video_file(scenes(4))]]), made("VideoMAE")
    frames = list(table[0]["image"][::2].permute(0, 2, 3, 1).numpy())
    batch = load(table, [T.Clip(2, 2, start=0), convert(processor)])
    assert_as_the_processor(batch, processor([frames], return_tensors="pt"))


def test_other_steps_and_annotations_go_with_a_processor():
    table = table_of({"image": ty.Image(), "boxes": ty.Boxes()}, [PICTURES[:1], [[[0, 0, 16, 24]]]])
    steps = [T.RandomHorizontalFlip(1), T.ConvertBoundingBoxFormat("cxcywh", normalized=True)]
    batch = load(table, [*steps, convert(made("Detr", size=EDGES))])
    assert torch.allclose(batch["boxes"][0], torch.tensor([[0.875, 0.25, 0.25, 0.5]]))
    views = {name: T.Views("image", convert(made(name))) for name in ("CLIP", "ViT")}
    assert set(load(table, views, fields=[])) == {"CLIP", "ViT"}
    with pytest.raises(ValueError, match="normalizes by itself"):
        load(table, [T.Normalize(0, 1), convert(made("ViT"))])


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("CLIP", {"resample": 0}, "resample=0"),
        ("CLIP", {"resample": 4}, "resample=4"),
        ("CLIP", {"crop_size": 300}, "crop_size="),
        ("ViT", {"do_pad": True}, "do_pad=True"),
        ("Detr", {"pad_size": {"height": 9, "width": 9}}, "pad_size="),
        ("Detr", {"size": {"max_height": 9, "max_width": 9}}, "size="),
        ("Qwen2VL", {"do_resize": False}, "do_resize=False"),
        ("ConvNext", {}, "not ConvNextImageProcessor"),
    ],
)
def test_what_is_not_reproduced_is_refused(family, options, message):
    with pytest.raises(ValueError, match=message):
        convert(made(family, **options))


def test_an_unknown_option_and_a_whole_processor_that_differs_are_refused():
    later = made("ViT")
    later.valid_kwargs, later.do_flip = TypedDict("Later", {"do_flip": bool}), True
    with pytest.raises(ValueError, match="do_flip=True"):
        convert(later)
    tokenizer = transformers.Qwen2Tokenizer({"a": 0}, [])
    assert convert(transformers.Siglip2Processor(made("Siglip2"), tokenizer)) == convert(made("Siglip2"))
    with pytest.raises(ValueError, match="max_num_patches=256, where that has 30"):
        convert(transformers.Siglip2Processor(made("Siglip2", max_num_patches=30), tokenizer))
    both = SimpleNamespace(
        image_processor=made("ViT"), feature_extractor=transformers.WhisperFeatureExtractor()
    )
    with pytest.raises(ValueError, match="images and sounds"):
        convert(both)


def test_a_subclass_and_native_pixels_are_refused():
    with pytest.raises(ValueError, match="Python step"):
        convert(type("CLIPImageProcessor", (transformers.CLIPImageProcessor,), {"__module__": __name__})())
    with pytest.raises(ValueError, match="8-bit RGB"):
        load(images(PICTURES[:1], pixels="native"), convert(made("CLIP")))
