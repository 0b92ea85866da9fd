"""Pipelines of torchvision, timm and Albumentations as the loader's steps."""

from tensoryard.conversion import convert

__all__ = ["convert"]
