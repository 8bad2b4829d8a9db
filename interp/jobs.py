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
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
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
_Replies = Iterator[tuple[int, _Reply]]
"""As the jobs end, each with its place in their list."""

_worker_number: int | None = None


@dataclass(frozen=True)
class Outcome(Generic[Job, Result]):
    index: int
    """The job's place in the list."""
    job: Job
    result: Result | None
    error: str | None
    """Why the job failed, in one message; None if it did not."""


class Pool(ABC):
    """Workers that last from one list of jobs to the next, and so may keep what they have loaded."""

    @property
    @abstractmethod
    def size(self) -> int:
        """How many jobs it runs at once."""

    def replies(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> _Replies:
        """The function, the jobs and the results must be picklable.

        A job whose worker dies starts again on another, so it must be safe to repeat.
        """
        return self._replies(partial(_in_callers_terms, UNDER_COMMAND.get(), function), jobs)

    @abstractmethod
    def _replies(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> _Replies: ...


def open_pool(workers: int | None, scheduler: str | None, *, one_task: bool = False) -> AbstractContextManager[Pool]:
    """`workers` is a number of new processes: one a core unless given, and 0 to work in this process. `scheduler` is
    the address of a Dask scheduler to use instead.

    Each job has one torch thread, unless the jobs are the parts of `one_task`. Then local workers divide the cores
    between them, and a cluster is sent no more jobs than it can begin.
    """
    if workers is not None and scheduler is not None:
        raise InputError("give a number of workers or a scheduler, not both")
    if workers is not None and workers < 0:
        raise InputError(f"workers must be 0 or more, not {workers}")
    if scheduler is not None and not scheduler.strip():
        raise InputError("the scheduler's address is empty; it looks like tcp://HOST:8786")
    if scheduler is not None:
        return _Cluster.open(scheduler, paced=one_task)
    if workers == 0:
        return nullcontext(_ThisProcess())
    count = workers or _cores()
    return _Processes.open(count, threads=max(1, torch.get_num_threads() // count) if one_task else 1)


def run_jobs(
    function: Callable[[Job], Result], jobs: Sequence[Job], *, workers: int | None = None, scheduler: str | None = None
) -> Iterator[Outcome[Job, Result]]:
    """Yield an outcome for each job as it ends, from a pool that lasts as long as the jobs."""
    opening = open_pool(workers, scheduler)

    def outcomes() -> Iterator[Outcome[Job, Result]]:
        with opening as pool:
            for index, reply in pool.replies(function, jobs):
                yield Outcome(index, jobs[index], *reply)

    return outcomes()


def worker_number() -> int | None:
    """Of this process among the local workers, from 0. None if it is not one of them."""
    return _worker_number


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


def _attempt_on_threads(threads: int, function: Callable[[Job], Result], job: Job) -> _Reply:
    torch.set_num_threads(threads)
    return _attempt(function, job)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _ThisProcess(Pool):
    @property
    def size(self) -> int:
        return 1

    def _replies(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> _Replies:
        return ((index, _attempt(function, job)) for index, job in enumerate(jobs))


@dataclass(frozen=True, eq=False)
class _Processes(Pool):
    """Each worker is an executor of its own, since one fails all of its jobs when one of its workers is killed."""

    start: Callable[[int], ProcessPoolExecutor]
    executors: list[ProcessPoolExecutor]
    """By the worker's number. Its process begins with its first job."""
    threads: int

    @classmethod
    @contextmanager
    def open(cls, count: int, threads: int) -> Iterator[Pool]:
        context = multiprocessing.get_context("spawn")
        workers_end, parents_end = context.Pipe(duplex=False)
        with ExitStack() as executors, workers_end, parents_end:

            def start(number: int) -> ProcessPoolExecutor:
                return executors.enter_context(ProcessPoolExecutor(1, context, _begin_worker, (workers_end, number)))

            yield cls(start, [start(number) for number in range(count)], threads)

    @property
    def size(self) -> int:
        return len(self.executors)

    def _replies(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> _Replies:
        waiting = deque(range(len(jobs)))
        deaths = [0] * len(jobs)
        idle = deque(range(self.size))
        busy: dict[Future[bytes], tuple[int, int]] = {}
        while waiting or busy:
            while waiting and idle:
                index = waiting.popleft()
                worker = idle.popleft()
                busy[self._submit(worker, pickle.dumps((self.threads, function, jobs[index])))] = index, worker
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                index, worker = busy.pop(future)
                idle.appendleft(worker)
                if not isinstance(future.exception(), BrokenProcessPool):
                    yield index, pickle.loads(future.result())
                    continue
                deaths[index] += 1
                if deaths[index] < ATTEMPTS:
                    waiting.appendleft(index)
                else:
                    yield index, (None, f"its worker died {ATTEMPTS} times, perhaps for lack of memory")

    def _submit(self, worker: int, work: bytes) -> Future[bytes]:
        """A worker that has died is replaced."""
        with suppress(BrokenProcessPool):
            return self.executors[worker].submit(_serve, work)
        self.executors[worker] = self.start(worker)
        return self.executors[worker].submit(_serve, work)


def _begin_worker(pipe: Connection, number: int) -> None:
    """A worker ends when its parent closes the pipe or dies. An orphan would keep its run locked."""
    global _worker_number
    _worker_number = number

    def watch() -> None:
        with suppress(EOFError, OSError):
            pipe.recv_bytes()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent stops its workers
    threading.Thread(target=watch, daemon=True).start()


def _serve(work: bytes) -> bytes:
    """Plain pickle, since multiprocessing's own passes a tensor as memory that dies with the worker."""
    return pickle.dumps(_attempt_on_threads(*pickle.loads(work)))


@dataclass(frozen=True, eq=False)
class _Cluster(Pool):
    client: Any
    address: str
    paced: bool
    """Whether jobs wait here for a free worker. Each holds a copy of its function, which may be large."""

    @classmethod
    @contextmanager
    def open(cls, address: str, paced: bool) -> Iterator[Pool]:
        try:
            from distributed import Client
        except ImportError as error:
            raise InputError("a scheduler needs Dask: pip install 'headwise[cluster]'") from error
        try:
            client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot reach a Dask scheduler at {address!r}: {error}") from error
        with client:
            yield cls(client, address, paced)

    @property
    def size(self) -> int:
        return max(1, sum(self.client.nthreads().values()))

    def _replies(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> _Replies:
        name = uuid.uuid4().hex
        waiting = deque(range(len(jobs)))
        sent: dict[Any, int] = {}
        ended: SimpleQueue[Any] = SimpleQueue()
        while waiting or sent:
            room = self.size - len(sent) if self.paced else len(waiting)
            for _ in range(min(room, len(waiting))):
                index = waiting.popleft()
                future = self._submit(partial(_attempt_on_threads, 1, function, jobs[index]), f"{name}-{index}")
                future.add_done_callback(ended.put)
                sent[future] = index
            future = self._next(ended)
            try:
                reply = future.result()
            except Exception as error:  # too many workers died under it, or the scheduler is gone
                reply = None, f"{type(error).__name__}: {error}"
            yield sent.pop(future), reply

    def _submit(self, job: Callable[[], _Reply], name: str) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # data that is scattered dies with its worker
            return self.client.submit(job, key=f"headwise-{name}")

    def _next(self, ended: SimpleQueue[Any]) -> Any:
        """A scheduler with no workers waits for some, which may be in a queue. That is said once each time."""
        had_workers = True
        while True:
            with suppress(Empty):
                return ended.get(timeout=IDLE_SECONDS)
            has_workers = bool(self.client.nthreads())
            if had_workers and not has_workers:
                advice = f"waiting for one, such as: dask worker {self.address} --nthreads 1"
                print(f"The scheduler at {self.address} has no workers; {advice}", file=sys.stderr, flush=True)
            had_workers = has_workers
