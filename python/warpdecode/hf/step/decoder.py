"""What the loop asks of a model: the logits after a prompt, and after each further token."""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from .graph import Replay

# The cache grows by at least this many slots at a time, and the step is then captured anew. So a high limit on the
# length costs no memory until the tokens are there.
GROWTH = 1024

CACHE = ALL_CACHE_NAMES[0]  # "past_key_values" in transformers 5.17, and "cache" in 5.25


@dataclass(frozen=True)
class Request:
    """One call of generate(), as transformers has prepared it."""

    input_ids: Tensor
    config: Any
    keywords: dict[str, Any]
    most_steps: int  # after the prefill

    @property
    def cache(self) -> Any:
        return self.keywords.get(CACHE)

    @functools.cached_property
    def mask(self) -> Tensor:
        """transformers 5.25 drops a mask that hides nothing, and notes its length."""
        mask: Tensor | None = self.keywords.get("attention_mask")
        if mask is None:
            return self.input_ids.new_ones(len(self.input_ids), getattr(self.config, "_mask_length", 0))
        return mask

    @property
    def cache_outlives(self) -> bool:
        return bool(self.config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False))


class Decoder(abc.ABC):
    """Borrows the keys and values from transformers' cache, for a run of steps with fixed addresses."""

    runs_torch: bool
    can_take_back = True

    def __init__(self, model: Any, request: Request) -> None:
        self.model, self.request = model, request
        self.device: torch.device = model.device
        self.length = request.mask.shape[1]  # of the cache
        self._last_positions = request.keywords["position_ids"][:, -1].expand(len(request.mask)).long().cpu()
        self._room = 0
        self._replay: Replay | None = None

    @abc.abstractmethod
    def _borrow(self, room: int, positions: Tensor) -> Callable[[Tensor], Tensor]:
        """A step that can be run `room` times. `positions`, on the host, are those of the last cached tokens."""

    @abc.abstractmethod
    def _give_back(self) -> None:
        """Leaves the first `self.length` tokens in the cache, in whichever layers were borrowed."""

    def prefill(self) -> Tensor:
        request = self.request
        logits: Tensor = self.model._prefill(request.input_ids, request.config, request.keywords).logits
        return logits[:, -1]

    def step(self, tokens: Tensor) -> Tensor:
        if self._replay is None or self._room == 0:
            self.close(give_back=True)
            taken = self.length - self.request.mask.shape[1]
            self._room = max(1, min(self.request.most_steps - taken, max(GROWTH, self.length // 8)))
            self._replay = Replay(self._borrow(self._room, self._last_positions + taken), self.device, self.runs_torch)
        logits = self._replay(tokens)
        self._room -= 1
        self.length += 1
        return logits

    def take_back(self) -> None:
        """Forgets the last step. Only `close` may follow."""
        self.length -= 1

    def close(self, give_back: bool) -> None:
        if self._replay is not None:
            self._replay.close()
            self._replay = None
        if give_back:
            self._give_back()
