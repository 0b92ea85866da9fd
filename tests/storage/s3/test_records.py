import tensoryard as ty
from tensoryard.storage import open_storage
from tests.launch import run_ranks


def put_and_gather(rank, location):
    writer = ty.RankWriter(location, {"text": ty.Text()})
    for sample in range(rank, 90, 3):
        writer.put({"text": str(sample) * 50}, id=sample)
    table = writer.gather(dst=1)
    return table and table.take(range(len(table)))["text"]


def test_ranks_gather_into_a_bucket_without_copying_parts(location, proxy):
    texts = [str(sample) * 50 for sample in range(90)]
    assert run_ranks(put_and_gather, 3, location) == [None, texts, None]
    table = ty.open(location)
    assert table.ids.tolist() == list(range(90))
    assert [record["text"] for record in table.of_rank(2)] == texts[2::3]
    uploads = [seen for seen in proxy.seen if seen.method == "PUT" and "safetensors" in seen.path]
    assert len(uploads) == sum("safetensors" in name for name in open_storage(location).names()) == 3
