"""A kernel that ends its process loses only its own rows."""

import os
import time
from types import SimpleNamespace

import pytest

from peers import schedule
from peers.cases import Case
from peers.isolation import DiedError, forked
from peers.sweep import Effort


@pytest.fixture
def no_gpu(monkeypatch):
    for name in ("gpu", "free_memory", "Layers"):
        monkeypatch.setattr(schedule, name, lambda *_, **__: None)
    monkeypatch.setattr(schedule.torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=0))
    monkeypatch.setattr(schedule, "Workload", lambda _, tokens, *__, **___: tokens)
    monkeypatch.setattr(schedule, "common_fields", lambda _: {})


def outcomes(cases):
    batches = schedule.time_all(cases, [(peer, case) for case in cases for peer in "ab"], Effort())
    return [{row["kernel"]: row.get("refused") for row in rows if "refused" in row} or len(rows) for rows in batches]


def test_a_crash_bans_that_peer_from_that_layer_at_that_size_and_up(no_gpu, monkeypatch):
    def rows_of(peer, case, tokens, _):
        if (peer, case.format, tokens) == ("a", "fp8", 2):
            os._exit(7)
        return [{"kernel": peer}]

    monkeypatch.setattr(schedule, "rows_of", rows_of)
    banned = {"a": "at 2 tokens, its process ended with status 7"}
    assert outcomes([Case("olmoe", "fp8", (2, 1, 4)), Case("olmoe", "bf16", (2,))]) == [banned, 3, banned, 3]


def test_a_layer_that_cannot_be_made_is_reported_and_the_next_is_timed(no_gpu, monkeypatch):
    monkeypatch.setattr(schedule, "rows_of", lambda peer, *_: [{"kernel": peer}])
    monkeypatch.setattr(schedule, "Layers", lambda _, format, *__: {"bf16": 1}[format])
    refused = dict.fromkeys(["warpdecode", "a", "b"], "at 1 tokens, KeyError: 'fp8'")
    assert outcomes([Case("olmoe", "fp8", (1,)), Case("olmoe", "bf16", (1,))]) == [refused, 3]


def test_a_hang_is_given_up():
    with pytest.raises(DiedError, match=r"no answer in 0\.05 s"):
        list(forked(lambda: time.sleep(600), patience=0.05))
