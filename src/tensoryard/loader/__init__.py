"""The loader: order, transforms and prefetch."""

from tensoryard.loader._batches import Batch, EpochPlan, Prepared
from tensoryard.loader._loader import Loader
from tensoryard.loader._order import OrderName
