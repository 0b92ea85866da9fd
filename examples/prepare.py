"""Pack a training table and a test table: python examples/prepare.py OUT [FOLDER | fashion-mnist]

With no source, it takes the 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI).
"""

import gzip
import sys
from pathlib import Path

import numpy as np

import tensoryard as ty

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Zalando Research's, as Debian packages it.


def fashion_mnist(split):
    if not FASHION_MNIST.is_dir():
        sys.exit("Fashion-MNIST is missing: apt-get install dataset-fashion-mnist")
    pixels = gzip.decompress((FASHION_MNIST / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((FASHION_MNIST / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(
        labels, np.uint8, offset=8
    )


def digits():
    from sklearn.datasets import load_digits

    data = load_digits()
    return (data.images * 255 / 16).astype(np.uint8), data.target


def table_of(pixels, labels):
    schema = {"image": ty.Image(size=pixels.shape[1:], encode="raw"), "label": ty.Array("int64")}
    with ty.TableWriter(None, schema) as writer:
        writer.put_batch({"image": pixels, "label": labels})
    return writer.close()


def split(table):
    """Hold every fifth record out for testing. A table too small for that is tested on itself."""
    ids = np.arange(len(table))
    return (table.select(ids[ids % 5 != 4]), table.select(ids[4::5])) if len(table) >= 5 else (table, table)


def prepare(out, source=None):
    if not source:
        tables = split(table_of(*digits()))
    elif source == "fashion-mnist":
        tables = table_of(*fashion_mnist("train")), table_of(*fashion_mnist("t10k"))
    else:
        tables = split(ty.pack(source, Path(out, "all"), mode="overwrite", on_error="skip"))
        tables[0].metadata.pop("skipped")  # It has been reported.
        if len(tables[0].metadata.get("classes", ())) > len(tables[0]):
            print("Some classes have no image to train on, so expect a poor accuracy.")
    for name, table in zip(("train", "test"), tables):
        print(f"{name}: {ty.pack(table, Path(out, name), mode='overwrite')}", flush=True)


if __name__ == "__main__":
    prepare(*sys.argv[1:])
