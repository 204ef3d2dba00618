"""Runs a generator in a process of its own, since a kernel that faults or hangs takes its process's GPU with it."""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


class DiedError(Exception):
    """The process raised an exception, ended early or hung."""


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def forked(produce: Callable[[], Iterator[Item]], patience: float) -> Iterator[Item]:
    """Yields what `produce` does, waiting at most `patience` seconds for each. The caller has not touched CUDA."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child() -> None:
        try:
            for item in produce():
                sender.send([item])
            sender.send([])
        except Exception as error:
            traceback.print_exc(limit=-4)
            sender.send(summary(error))

    process = context.Process(target=child, daemon=True)
    process.start()
    sender.close()
    try:
        while receiver.poll(patience):
            message = receiver.recv()
            if isinstance(message, str):
                raise DiedError(message)
            if not message:
                return
            yield message[0]
        raise DiedError(f"no answer in {patience:g} s")
    except EOFError:
        process.join()
        raise DiedError(f"its process ended with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
