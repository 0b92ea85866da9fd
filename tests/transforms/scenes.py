"""Pictures of coloured rectangles on black, with every kind of annotation. A label says its colour."""

import itertools

import numpy as np

import tensoryard as ty

COLOURS = np.array([each for each in itertools.product((0, 130, 255), repeat=3) if 255 in each], np.uint8)


def scene(number, objects):
    """Objects lie in the four quarters. Keypoints are a nose, above a left and a right foot."""
    rng = np.random.default_rng(number)
    width, height = rng.integers(64, 100, 2)
    record = {
        "image": np.zeros((height, width, 3), np.uint8),
        "mask": np.zeros((height, width), np.uint8),
        "instances": np.zeros((objects, height, width), np.bool_),
        "boxes": np.zeros((objects, 4)),
        "keypoints": np.zeros((objects, 3, 3)),
        "labels": (4 * number + np.arange(objects)) % len(COLOURS) + 1,
        "number": number,
    }
    record["names"] = [f"colour {label}" for label in record["labels"]]
    for row, label in enumerate(record["labels"]):
        left, top = np.array([row % 2, row // 2]) * (width, height) // 2 + rng.integers(1, 6, 2)
        right, bottom = np.array([left, top]) + rng.integers(20, 26, 2)
        place = slice(top, bottom), slice(left, right)
        record["image"][place], record["mask"][place] = COLOURS[label - 1], label
        record["instances"][row][place] = True
        record["boxes"][row] = left, top, right, bottom
        record["keypoints"][row] = [
            (left + 10, top + 6, 2),
            (left + 6, bottom - 7, 2),
            (right - 7, bottom - 7, 1),
        ]
    return record


SCHEMA = {
    "image": ty.Image(),
    "mask": ty.Mask(),
    "instances": ty.InstanceMasks(),
    "boxes": ty.Boxes(labels=["labels", "names"]),
    "keypoints": ty.Keypoints(flip_pairs=[(1, 2)]),
    "labels": ty.Array("int64", (None,)),
    "names": ty.Json(),
    "number": ty.Array("int64"),
}


def written(schema, records):
    with ty.TableWriter(None, schema) as writer:
        for record in records:
            writer.put({name: record[name] for name in schema})
    return writer.close()


def scenes(**fields):
    """Five records, with from none to four objects. No two objects have one colour."""
    return written(SCHEMA | fields, [scene(number, (number + 1) % 5) for number in range(5)])
