"""Every command and program under "What do you have?" on the packing page."""

import gzip
import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import tensoryard as ty
from tensoryard.cli import main
from tests.packing.sources.test_tokens import EOS, joined, megatron
from tests.packing.support import JPEGS, columns, mask_file, samples, tar, write

PAGE = (Path(__file__).parents[2] / "docs/reference/packing.md").read_text()
MASK = [[0, 3] * 8] * 16  # As large as the images.
SECTION = PAGE[PAGE.index("## What do you have?") : PAGE.index("## Options")]
DOCUMENTS = [[5, 6, EOS], [7, EOS]]
EXPECTED = {
    "imagenet-train.ty": {"label": [0, 1]},
    "imagenet-val.ty": {"image": JPEGS[2:3], "label": [1]},
    "pets-train.ty": {"label": [0, 1, 2]},
    "pets-val.ty": {"label": [0, 2]},
    "kaggle.ty": {"image": JPEGS[:2], "label": [4, 2]},
    "species.ty": {"image": JPEGS[:2], "label": [1, 0]},
    "captioned.ty": {"image": JPEGS[:1], "caption": ["A cat"]},
    "imagefolder.ty": {"image": JPEGS[:1], "text": ["A dog"]},
    "shards.ty": {"cls": [0, 1]},
    "repo.ty": {"x": [1, 2]},
    "web.ty": {"text": ["a b a", ""]},
    "corpus.ty": {"tokens": DOCUMENTS},
    "nano.ty": {"tokens": DOCUMENTS},
    "coco.ty": {"image": JPEGS[:2], "boxes": [[[1, 2, 4, 6]], []], "labels": [[17], []]},
    "voc.ty": {"image": JPEGS[:1]},
    "masked.ty": {"image": JPEGS[:1]},
    "tokens.ty": {"tokens": [[1, 2, 1]]},
}


def prepare(root):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    tokenizers = pytest.importorskip("tokenizers")
    write(root, ["imagenet/train/n01/a.JPEG", "imagenet/train/n02/b.JPEG", "imagenet/val/c.JPEG"])
    write(
        root, [f"pets/{name}/0.jpg" for name in ("train/cat", "train/dog", "train/eel", "val/cat", "val/eel")]
    )
    for folder in "kaggle/train_images", "coco/train2017":
        write(root / folder, ["a1.jpg", "b2.jpg"])
    for name in "captioned/0.jpg", "imagefolder/0.jpg", "VOC2012/JPEGImages/x.jpg":
        write(root, [name])
    coco = {
        "images": [{"id": 7, "file_name": "a1.jpg"}, {"id": 9, "file_name": "b2.jpg"}],
        "categories": [{"id": 1, "name": "person"}, {"id": 17, "name": "cat"}],
        "annotations": [{"image_id": 7, "category_id": 17, "bbox": [1, 2, 3, 4], "iscrowd": 0}],
    }
    files = {
        "imagenet/val.txt": "c.JPEG 1\n",
        "kaggle/train.csv": "id,target,species\na1,4,owl\nb2,2,emu\n",
        "coco/annotations/instances_train2017.json": json.dumps(coco),
        "VOC2012/ImageSets/Segmentation/train.txt": "x\n",
        "VOC2012/SegmentationClass/x.png": mask_file(MASK),
        "masked/pairs.csv": "image,mask\n0.jpg,0.png\n",
        "masked/0.jpg": JPEGS[0],
        "masked/0.png": mask_file(MASK),
        "captioned/0.txt": "A cat\n",
        "imagefolder/metadata.jsonl": '{"file_name": "0.jpg", "text": "A dog"}\n',
        "web/0.jsonl.gz": gzip.compress(b'{"text": "a b a"}\n{"text": ""}\n'),
        "train.bin": joined(DOCUMENTS),
        "shards/README.md": "",
        "repo/data/README.md": "",
    }
    write(root, files)
    for n in range(2):
        tar(root / f"shards/train-00{n}.tar", samples([n]))
    for split in "train", "test":
        parquet.write_table(pyarrow.table({"x": [1, 2]}), root / f"repo/data/{split}-00000-of-00001.parquet")
    megatron(root, DOCUMENTS).rename(root / "corpus.bin")
    (root / "a.idx").rename(root / "corpus.idx")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(root / "tokenizer.json"))


@pytest.mark.filterwarnings("error::UserWarning")
def test_each_recipe_gives_the_right_table_without_a_warning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare(tmp_path)
    for command in re.findall(r"`tensoryard (pack [^`]+)`", SECTION):
        for more in ["--dry-run", "--json"], ["--workers", "0"]:
            result = CliRunner().invoke(main, [*shlex.split(command), *more], catch_exceptions=False)
            assert (result.exit_code, result.stderr) == (0, ""), command
            assert "--json" not in more or json.loads(result.stdout)["records"], result.stdout
    exec("\n".join(re.findall(r"```python\n(.*?)```", SECTION, re.DOTALL)), {})
    assert {path.name for path in tmp_path.glob("*.ty")} == set(EXPECTED)
    for name, expected in EXPECTED.items():
        packed = columns(ty.open(name))
        assert {field: packed[field] for field in expected} == expected, name
    assert [ty.open(name)[0]["mask"].tolist() for name in ("voc.ty", "masked.ty")] == [MASK] * 2
    assert ty.open("imagenet-val.ty").metadata == {"classes": ["n01", "n02"]}
