"""The transformers integration. Importing it registers `experts_implementation="warpdecode"`."""

from .loading import from_pretrained
from .replace import Entry, Report, accelerate

__all__ = ["Entry", "Report", "accelerate", "from_pretrained"]
