import io
import tarfile

import tensoryard as ty
from tests.samples import encoded, picture

RANKS = 2


def write_tars(folder):
    folder.mkdir()
    for shard in range(2):
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for number in range(32 * shard, 32 * shard + 32):
                files = {"jpg": encoded(picture(40, 50, number)), "cls": b"%d" % (number % 10)}
                for ending, data in files.items():
                    member = tarfile.TarInfo(f"{number}.{ending}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def prepare(folder):
    write_tars(folder / "shards")
    ty.pack(f"{folder}/shards/*.tar", folder / "train", workers=0, copy=False)


def check(folder, names):
    assert names["step"] == 2 and names["weights"].sum() == 10
    assert ty.load(folder / "checkpoints" / "step-00000002")["loader"]["epoch"] == 2
    assert list(folder.glob("cache/*/??/*"))
