"""The code of vLLM's that the library may stand in for."""

from .._reviews import Reviews

_REVIEWS = Reviews(__package__, "vLLM")
DIGESTS, reason_of = _REVIEWS.digests, _REVIEWS.reason_of
require_reviewed, require_plain = _REVIEWS.require_reviewed, _REVIEWS.require_plain
