"""What parties compare to see that they hold the same schema, or the same consortium."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel


def fingerprint_of(agreed: BaseModel, exclude: Any = None) -> bytes:
    # Without the defaults, a release that adds a setting gives an old file the same fingerprint.
    content = agreed.model_dump(mode="json", exclude=exclude, exclude_defaults=True)
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).digest()
