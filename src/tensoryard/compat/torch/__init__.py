"""torch's DataLoader, with exact resumes, and with native speed for folders of images."""

from tensoryard.compat.torch._data_loader import DataLoader, like

__all__ = ["DataLoader"]
