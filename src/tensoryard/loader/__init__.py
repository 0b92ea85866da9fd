"""The loader: the order of samples, reading ahead, and the workers that make batches."""

from tensoryard.loader._adapters import load_adapters
from tensoryard.loader._arguments import rank_and_world_size
from tensoryard.loader._batch import Batch
from tensoryard.loader._loader import Loader, assign_ranks
from tensoryard.loader._state import is_mixture, samples_taken
from tensoryard.loader.orders import Dataset, Epoch, Order, OrderName, Picks, Share, Window, run_of
