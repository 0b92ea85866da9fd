"""Pipelines of torchvision, timm and Albumentations as our own steps. None of the three is imported here."""

from tensoryard.conversion._batches import converted_for_batches
from tensoryard.conversion._columns import converted
from tensoryard.conversion._convert import convert, for_tensors
