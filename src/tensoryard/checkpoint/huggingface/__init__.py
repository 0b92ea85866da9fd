"""Models of transformers and peft, whose files differ from their `state_dict()`.

The names and conversions are always those libraries' own. Neither is imported before a model needs it.
"""

from tensoryard.checkpoint.huggingface._folder import (
    ADAPTER_CONFIG,
    CONFIG,
    EXPLICIT_WEIGHTS,
    describe_folder,
    json_in,
)
from tensoryard.checkpoint.huggingface._initial import initialise, unset_buffers
from tensoryard.checkpoint.huggingface._loading import Translation, translate
from tensoryard.checkpoint.huggingface._publishing import Publication, publications
from tensoryard.checkpoint.huggingface._settings import describe_models, restore_settings
from tensoryard.checkpoint.huggingface._tracing import Tracer
