"""Seeds that are a function of where a run stands, so that there is no state to save."""

import hashlib


def derive_seed(*keys: int) -> int:
    """Return a 32-bit seed that depends on every key and on their order, on any platform."""
    text = ",".join(str(int(key)) for key in keys)
    return int.from_bytes(hashlib.blake2b(text.encode("ascii"), digest_size=4).digest(), "little")
