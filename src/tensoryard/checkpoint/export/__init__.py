"""Exporting: a checkpoint's weights, or a table, in the formats that other tools open."""

from tensoryard.checkpoint.export._export import export
