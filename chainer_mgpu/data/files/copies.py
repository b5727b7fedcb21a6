"""Augmented copies of one photo, known by the names that tools give them."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Roboflow's and Augmentor's endings, which no other picture has.
_TOOL_ENDING = re.compile(r"(.+)\.rf\.\w{20,32}|(.+_original_.+)_[0-9a-f-]{36}")
# People's own, which count only beside the original: apple_rot_1 alone is a rotten apple.
_OWN_ENDING = re.compile(
    r"(.+?)(?:[-_ ]+(?:aug|augmented|[hv]?flip|flipped|mirror|rot|rotated|copy)[-_ ]?\d*)+"
)
_HINT = re.compile(r"\.rf\.|_original_|aug|flip|mirror|rot|copy")  # far quicker than those two


def find_originals(names: Sequence[str]) -> dict[str, str]:
    """For each lower-case name of a copy, or of a photo that has copies, the photo's name."""
    known = set(names)
    originals = {}
    for name in filter(_HINT.search, names):
        if match := _TOOL_ENDING.fullmatch(name):
            originals[name] = match[1] or match[2]
        elif (match := _OWN_ENDING.fullmatch(name)) and match[1] in known:
            originals[name] = originals[match[1]] = match[1]
    return originals


def find_copies(trained: Sequence[str], scored: Sequence[str]) -> list[int]:
    """The positions of the ``scored`` names that are of the same photo as a ``trained`` one."""
    originals = find_originals([*trained, *scored])
    # A name on both sides shows that each side numbers its own photos.
    namesakes = {originals.get(name) for name in set(trained).intersection(scored)}
    photos = {originals[name] for name in trained if name in originals} - namesakes
    return [i for i, name in enumerate(scored) if originals.get(name) in photos]
