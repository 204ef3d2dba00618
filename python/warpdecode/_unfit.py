"""How an adapter gives up on a part of its host's model, which then keeps the host's own code."""

from typing import Any


class UnfitError(Exception):
    """Its message is the reason that the user sees."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise UnfitError(reason)
