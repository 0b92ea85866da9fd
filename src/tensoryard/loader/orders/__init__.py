"""The orders in which a loader can serve a table."""

from tensoryard.loader.orders._choose import OrderName, Sampling, order_of
from tensoryard.loader.orders._columns import Keys, Numbers
from tensoryard.loader.orders._grouped import Grouped
from tensoryard.loader.orders._order import (
    Dataset,
    Epoch,
    Order,
    Picks,
    Random,
    Segment,
    Sequential,
    Share,
    Stint,
    Window,
)
from tensoryard.loader.orders._quasi_random import QuasiRandom, run_length, run_of
