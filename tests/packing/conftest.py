import pytest


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("tensoryard.packing.sources._source._SMALLEST_PIECE_BYTES", 1)
