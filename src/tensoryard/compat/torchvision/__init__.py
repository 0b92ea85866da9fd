"""Pipelines of torchvision and timm as native steps. Neither package is imported here."""

from tensoryard.compat.torchvision._convert import convert

__all__ = ["convert"]
