"""Image formats. Each is a module whose `read(path, hints)` gives a lazy `Image`."""

from embryodb.formats.images.hints import Hints
from embryodb.formats.images.registry import address_of, is_image, list_series, open_image

__all__ = ["Hints", "address_of", "is_image", "list_series", "open_image"]
