"""Documents of tokens as sequences of one length, for language models."""

from tensoryard.text._model_arguments import add_model_arguments
from tensoryard.text._sequences import sequences
