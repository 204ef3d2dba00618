"""The transformers integration. Importing it registers `experts_implementation="warpdecode"`."""

from .loading import from_pretrained
from .replace import accelerate, restore
from .report import Entry, Report

__all__ = ["Entry", "Report", "accelerate", "from_pretrained", "restore"]
