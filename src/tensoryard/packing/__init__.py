"""Turning other people's datasets into tables."""

from tensoryard.packing._pack import pack

__all__ = ["pack"]
