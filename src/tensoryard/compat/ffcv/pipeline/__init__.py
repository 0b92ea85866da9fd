"""FFCV's `pipeline` package."""

from tensoryard.compat.ffcv.pipeline.compiler import Compiler
from tensoryard.compat.ffcv.pipeline.pipeline_spec import PipelineSpec

__all__ = ["Compiler", "PipelineSpec"]
