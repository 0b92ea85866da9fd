"""Sources for `ty.pack` that need more than a path to be understood."""

from tensoryard.packing import Coco, LeRobot, List, Tokens

__all__ = ["Coco", "LeRobot", "List", "Tokens"]
