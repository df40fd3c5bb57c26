"""Prepares all jobs side by side, lets them measure in turn, and prints each row as it comes."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from bench.runtime.chat_model import WEIGHTS
from bench.runtime.common import Row, Setup
from bench.workers import Worker, progress


@dataclass(frozen=True)
class Job:
    topic: str
    function: str
    model: str = ""
    """The export that it needs."""
    arguments: tuple[str, ...] = ()
    tunes: bool = False
    """Whether it builds engines in its turn, which makes that long."""


JOBS = (
    Job("shapes", "serving:bert_shapes_job", "bert"),
    Job("shapes", "serving:resnet_job", "resnet50"),
    Job("shapes", "serving:many_shapes_job", "minilm"),
    *(Job("ranges", "ranges:ranges_job", model, (model,), tunes=True) for model in ("bert", "resnet50")),
    Job("threads", "serving:threads_job", "minilm"),
    Job("enqueue", "serving:enqueue_job", "minilm"),
    *(
        Job("cache", function, model, (model,))
        for model in ("bert", "resnet50")
        for function in ("files:fill_cache_job", "files:cached_build_job")
    ),
    Job("cache", "files:misses_job"),
    Job("files", "files:save_engines_job", "minilm"),
    Job("files", "files:hidden_gpu_job"),
    Job("files", "files:from_cpu_job"),
    Job("files", "files:read_only_job"),
    Job("decoding", "decoding:decoding_job", arguments=("gpt2",)),
    Job("decoding", "decoding:decoding_job", arguments=("whisper",)),
    Job("decoding", "tacotron:step_job", tunes=True),
    *(Job("chat", "chat:engine_job", arguments=(form,), tunes=True) for form in (*WEIGHTS, "exported")),
    *(
        Job("chat", "chat:memory_job", arguments=(weights, contender))
        for weights in WEIGHTS
        for contender in ("Propfan", "ONNX Runtime")
    ),
    Job("chat", "chat:pytorch_job"),
    *(Job("recurrent", "recurrent:recurrent_job", arguments=(precision,)) for precision in ("fp32", "fp16")),
    Job("operators", "operators:operators_job"),
)
TOPICS = tuple(dict.fromkeys(job.topic for job in JOBS))
VERDICTS = {True: "yes", False: "no", None: ""}


def run(setup: Setup, topics: Sequence[str], timeout: float) -> bool:
    """Says whether every job gave its rows, whether or not they meet their goals."""
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    os.environ.setdefault("PROPFAN_LOG", "warning")
    setup.workspace.folder.mkdir(parents=True, exist_ok=True)
    jobs = [job for job in JOBS if job.topic in topics]
    deadline = time.monotonic() + timeout

    def export(model: str) -> None:
        setup.workspace.complete({model: []}, ["torchscript"], timeout)

    def prepare(job: Job) -> Worker:
        if job.model and setup.model(job.model) in exports:
            exports[setup.model(job.model)].result()
        worker = Worker("bench.runtime.common:start_job", job.function, setup, *job.arguments)
        worker.wait_until_ready(deadline)
        return worker

    missing = {setup.model(job.model) for job in jobs if job.model and not setup.onnx(job.model).exists()}
    with ThreadPoolExecutor(len(jobs) + len(missing)) as pool:
        exports = {model: pool.submit(export, model) for model in missing}
        workers = list(pool.map(prepare, jobs))
    progress("all is prepared")

    print("| measurement | result | goal | met |\n| --- | --- | --- | --- |", flush=True)
    for job, worker in zip(jobs, workers, strict=True):
        rows = worker.results(min(timeout, 30) if setup.on_gpu and not job.tunes else timeout)
        if worker.problem:
            rows.append(Row(" ".join((job.function, *job.arguments)), f"failed: {worker.problem}", met=False))
        for row in rows:
            print(f"| {row.subject} | {row.result} | {row.goal} | {VERDICTS[row.met]} |", flush=True)
    return not any(worker.problem for worker in workers)
