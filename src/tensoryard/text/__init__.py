"""Documents of tokens as sequences of one length, for language models."""

from tensoryard.text._sequences import sequences
