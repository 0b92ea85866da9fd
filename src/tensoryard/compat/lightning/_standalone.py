"""The callback for `pytorch_lightning`."""

from pytorch_lightning import Callback

from tensoryard.compat.lightning._hooks import Hooks


class Loaders(Hooks, Callback):
    pass
