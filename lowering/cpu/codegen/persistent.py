"""Machine code in JAX's persistent cache, for a user who has turned that on."""

import gzip
import zlib
from collections.abc import Callable
from contextlib import suppress

from onnxjit.lowering import xla


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives. An entry that is damaged fails gzip's checksum, and is passed over."""
    if (cache := xla.persistent_cache()) is None:
        return make()
    with suppress(OSError, EOFError, zlib.error):
        if entry := cache.get(key):
            return gzip.decompress(entry)
    code = make()
    with suppress(OSError):
        cache.put(key, gzip.compress(code))
    return code
