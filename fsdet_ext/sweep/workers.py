"""Runs a sweep's experiments in worker processes, so that a crash or a kill affects only one experiment."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from fsdet_ext.errors import FsdetError
from fsdet_ext.sweep.jobs import Command, Job, Outcome, run_job

_MAX_JOBS_PER_PROCESS = 50  # mmengine keeps every run's logger, with its open file


class _Worker:
    """A restartable process that uses one GPU, or `thread_count` CPU threads."""

    def __init__(self, gpu_id: str | None, thread_count: int) -> None:
        self._gpu_id = gpu_id
        self._thread_count = thread_count
        self._job_count = 0
        self._executor: ProcessPoolExecutor | None = None

    def submit(self, job: Job[Any], command: Command, keep_model: bool, wait_for_lock: bool) -> Future[Outcome]:
        if self._job_count == _MAX_JOBS_PER_PROCESS:
            self.stop()
        if self._executor is None:
            self._executor = ProcessPoolExecutor(
                max_workers=1,
                mp_context=multiprocessing.get_context("spawn"),
                initializer=_initialize_process,
                initargs=(self._gpu_id, self._thread_count),
            )
        self._job_count += 1
        return self._executor.submit(run_job, job, command, keep_model, wait_for_lock)

    def stop(self) -> None:
        if self._executor:
            self._executor.shutdown()
        self._executor = None
        self._job_count = 0


def _initialize_process(gpu_id: str | None, thread_count: int) -> None:
    if gpu_id is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu_id
    torch.set_num_threads(thread_count)
    multiprocessing.set_start_method(None, force=True)  # "spawn" was for this process, not for its data loaders
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and kills its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def list_visible_gpus() -> list[str]:
    """Return, per GPU, the value of CUDA_VISIBLE_DEVICES that selects it."""
    gpu_count = torch.cuda.device_count()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible_devices.split(",")[:gpu_count] if visible_devices else list(map(str, range(gpu_count)))


def run_jobs(
    jobs: Sequence[Job[Any]],
    command: Command,
    worker_count: int,
    keep_models: bool,
    on_start: Callable[[Job[Any]], None],
) -> Iterator[tuple[Job[Any], Outcome]]:
    """Yield each job as it ends. A job that another sweep has locked is queued again, and then waits for the lock."""
    gpu_ids = list_visible_gpus()
    thread_count = max(1, torch.get_num_threads() // worker_count)
    idle_workers = [
        _Worker(gpu_ids[index % len(gpu_ids)] if gpu_ids else None, thread_count) for index in range(worker_count)
    ]
    queue = deque((job, False) for job in jobs)  # (job, whether to wait for its lock)
    unrelated_processes = set(multiprocessing.active_children())
    running: dict[Future[Outcome], tuple[Job[Any], _Worker]] = {}
    try:
        while queue or running:
            while queue and idle_workers:
                job, wait_for_lock = queue.popleft()
                worker = idle_workers.pop()
                on_start(job)
                running[worker.submit(job, command, keep_models, wait_for_lock)] = job, worker
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, worker = running.pop(future)
                idle_workers.append(worker)
                outcome = _get_outcome(future)
                if outcome.error:
                    worker.stop()  # a failure such as a CUDA error can leave the process unusable
                if outcome.is_locked:
                    queue.append((job, True))
                else:
                    yield job, outcome
    finally:
        if running:
            for process in set(multiprocessing.active_children()) - unrelated_processes:
                process.kill()
        for worker in idle_workers:
            worker.stop()


def _get_outcome(future: Future[Outcome]) -> Outcome:
    try:
        return future.result()
    except BrokenProcessPool:
        return Outcome(error="Its process was killed, possibly for lack of memory.")
    except (FsdetError, OSError) as error:
        return Outcome(error=str(error))
