"""The kinds of value that a setting may have. msgspec checks them, and reads them from text."""

import sys
from typing import Annotated

from msgspec import Meta

Whole = Annotated[int, Meta(ge=0, lt=2**31)]
Count = Annotated[int, Meta(ge=1, lt=2**31)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
