"""The callback for `lightning.pytorch`."""

from lightning.pytorch import Callback

from tensoryard.compat.lightning._hooks import Hooks


class Loaders(Hooks, Callback):
    pass
