"""Whole decode steps behind transformers' generate(). Nothing is kept from one call to the next."""

import functools
from typing import Any

from torch import Tensor

from .choice import Path, decoder_for, model_path
from .decoder import Request
from .graph import log
from .loop import decode

__all__ = ["Path", "install", "remove"]


class _Stepping:
    """Mixed in ahead of a model's own class, since generate() looks its loop up on the class."""

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        most_steps = (stopping_criteria.max_length or generation_config.max_length) - input_ids.shape[1] - 1
        request = Request(input_ids, generation_config, model_kwargs, most_steps)
        decoder, path = (None, Path("transformers", "synced_gpus")) if synced_gpus else decoder_for(self, request)
        log.info("%s", path)
        if decoder is not None:
            return decode(decoder, logits_processor, stopping_criteria, streamer)
        arguments = input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer
        return super()._sample(*arguments, **model_kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return _blank, (_host_class(self),), self.__getstate__()


def _host_class(model: Any) -> Any:
    return type(model).__bases__[1]


@functools.cache
def _stepping_class(host: Any) -> Any:
    """It goes by the host's name and module, by which transformers knows a model and writes it into config.json."""
    names = {"__module__": host.__module__, "__qualname__": host.__qualname__, "__doc__": host.__doc__}
    return type(host)(host.__name__, (_Stepping, host), names)


def _blank(host: Any) -> Any:
    return object.__new__(_stepping_class(host))


def install(model: Any) -> Path:
    if model.can_generate() and not model.config.is_encoder_decoder and not isinstance(model, _Stepping):
        model.__class__ = _stepping_class(model.__class__)
    return model_path(model)


def remove(model: Any) -> None:
    if _Stepping in type(model).__bases__:
        model.__class__ = _host_class(model)
