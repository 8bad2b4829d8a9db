"""One function over many jobs, on local processes or a Dask cluster. A job that fails does not stop the rest.

Local work uses the standard library. In joblib, one worker that is killed fails every job. Dask is optional, and its
local cluster would open ports that run what any user of a shared machine sends them.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import torch

from interp.errors import UNDER_COMMAND, InputError

Job = TypeVar("Job")
Result = TypeVar("Result")

ATTEMPTS = 3
"""How many local workers may die under one job before it counts as failed. A Dask scheduler has its own limit."""
CONNECT_SECONDS = 10
IDLE_SECONDS = 10.0
"""How long a cluster may be silent before it is asked whether it has workers."""

_Reply = tuple[Any, str | None]
"""A result, or why there is none."""


@dataclass(frozen=True)
class Outcome(Generic[Job, Result]):
    index: int
    """The job's place in the list."""
    job: Job
    result: Result | None
    error: str | None
    """Why the job failed, in one message; None if it did not."""


def run_jobs(
    function: Callable[[Job], Result], jobs: Sequence[Job], *, workers: int | None = None, scheduler: str | None = None
) -> Iterator[Outcome[Job, Result]]:
    """Yield an outcome for each job as it ends. The function, the jobs and the results must be picklable.

    `workers` is a number of new processes with one torch thread each: one a core unless given, and 0 to work in this
    process. `scheduler` is the address of a Dask scheduler to use instead. A job whose worker dies starts again on
    another, so it must be safe to repeat.
    """
    if workers is not None and scheduler is not None:
        raise InputError("give a number of workers or a scheduler, not both")
    if workers is not None and workers < 0:
        raise InputError(f"workers must be 0 or more, not {workers}")
    if scheduler is not None and not scheduler.strip():
        raise InputError("the scheduler's address is empty; it looks like tcp://HOST:8786")
    replies: Iterator[tuple[int, _Reply]]
    function = partial(_in_callers_terms, UNDER_COMMAND.get(), function)
    if scheduler is not None:
        replies = _on_cluster(function, jobs, scheduler)
    elif workers == 0:
        replies = ((index, _attempt(function, job)) for index, job in enumerate(jobs))
    else:
        replies = _on_processes(function, jobs, workers or _cores())
    return (Outcome(index, jobs[index], *reply) for index, reply in replies)


def _in_callers_terms(under_command: bool, function: Callable[[Job], Result], job: Job) -> Result:
    """A worker's messages name options as those of the process that sent the job do."""
    token = UNDER_COMMAND.set(under_command)
    try:
        return function(job)
    finally:
        UNDER_COMMAND.reset(token)


def _attempt(function: Callable[[Job], Result], job: Job) -> _Reply:
    try:
        return function(job), None
    except InputError as error:
        return None, str(error)
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"


def _attempt_on_one_thread(function: Callable[[Job], Result], job: Job) -> _Reply:
    torch.set_num_threads(1)
    return _attempt(function, job)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _on_processes(function: Callable[[Job], Result], jobs: Sequence[Job], count: int) -> Iterator[tuple[int, _Reply]]:
    """Each worker is a pool of its own, since a pool fails all of its jobs when one of its workers is killed."""
    context = multiprocessing.get_context("spawn")
    workers_end, parents_end = context.Pipe(duplex=False)
    new_pool = partial(ProcessPoolExecutor, 1, context, _end_with_parent, (workers_end,))
    waiting = deque(range(len(jobs)))
    deaths = [0] * len(jobs)
    idle: list[ProcessPoolExecutor] = []
    busy: dict[Future[bytes], tuple[int, ProcessPoolExecutor]] = {}
    with ExitStack() as pools, workers_end, parents_end:
        while waiting or busy:
            while waiting and len(busy) < count:
                pool = idle.pop() if idle else pools.enter_context(new_pool())
                with suppress(BrokenProcessPool):  # it died while idle
                    future = pool.submit(_serve, pickle.dumps((function, jobs[waiting[0]])))
                    busy[future] = waiting.popleft(), pool
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                index, pool = busy.pop(future)
                if not isinstance(future.exception(), BrokenProcessPool):
                    idle.append(pool)
                    yield index, pickle.loads(future.result())
                    continue
                deaths[index] += 1
                if deaths[index] < ATTEMPTS:
                    waiting.appendleft(index)
                else:
                    yield index, (None, f"its worker died {ATTEMPTS} times, perhaps for lack of memory")


def _end_with_parent(pipe: Connection) -> None:
    """A worker ends when its parent closes the pipe or dies. An orphan would keep its run locked."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            pipe.recv_bytes()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent stops its workers
    threading.Thread(target=watch, daemon=True).start()


def _serve(work: bytes) -> bytes:
    """Plain pickle, since multiprocessing's own passes a tensor as memory that dies with the worker."""
    return pickle.dumps(_attempt_on_one_thread(*pickle.loads(work)))


def _on_cluster(function: Callable[[Job], Result], jobs: Sequence[Job], address: str) -> Iterator[tuple[int, _Reply]]:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("a scheduler needs Dask: pip install 'headwise[cluster]'") from error
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address!r}: {error}") from error
    with client:
        name = uuid.uuid4().hex
        futures = {
            client.submit(partial(_attempt_on_one_thread, function, job), key=f"headwise-{name}-{index}"): index
            for index, job in enumerate(jobs)
        }
        for future in _as_they_end(client, futures, address):
            try:
                reply = future.result()
            except Exception as error:  # too many workers died under it, or the scheduler is gone
                reply = None, f"{type(error).__name__}: {error}"
            yield futures[future], reply


def _as_they_end(client: Any, futures: Collection[Any], address: str) -> Iterator[Any]:
    """A scheduler with no workers waits for some, which may be in a queue. That is said once each time."""
    ended: SimpleQueue[Any] = SimpleQueue()
    for future in futures:
        future.add_done_callback(ended.put)
    left = len(futures)
    had_workers = True
    while left:
        try:
            future = ended.get(timeout=IDLE_SECONDS)
        except Empty:
            has_workers = bool(client.nthreads())
            if had_workers and not has_workers:
                advice = f"waiting for one, such as: dask worker {address} --nthreads 1"
                print(f"The scheduler at {address} has no workers; {advice}", file=sys.stderr, flush=True)
            had_workers = has_workers
        else:
            left -= 1
            yield future
