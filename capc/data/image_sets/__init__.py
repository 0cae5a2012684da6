"""Sets of images, and tables that name images. Readers only list the images; load decodes them."""

from capc.data.image_sets.reading import read, refine

__all__ = ["read", "refine"]
