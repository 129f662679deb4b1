"""OpenVINO GenAI, reading the same GGUF files as llama.cpp."""

from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks.alternation import Setup, Timer, isolated
from benchmarks.cases import Case, Start, Throughput
from benchmarks.checkpoints import GPT2
from benchmarks.llama_cpp import gguf

NAME = "OpenVINO GenAI"

_FILE_TYPES = {"bf16": "f16", "q8_0": "Q8_0", "Q4_0": "Q4_0"}


def version() -> str:
    return metadata.version("openvino-genai")


def setups(case: Case, threads: int) -> list[Setup]:
    if isinstance(case, Start) or case.model == GPT2 or case.weights not in _FILE_TYPES:  # Its reader's limits.
        return []
    return [isolated(_load, gguf(case.model, _FILE_TYPES[case.weights]), case, threads, repeats=case.repeats)]


def _load(file: Path, case: Throughput, threads: int) -> Timer:
    import openvino
    import openvino_genai

    # Unlike the default paged back end, SDPA has no prefix cache.
    pipeline = openvino_genai.LLMPipeline(file, "CPU", ATTENTION_BACKEND="SDPA", INFERENCE_NUM_THREADS=threads)
    prompts = case.prompts()

    def timer() -> float:
        ids = openvino.Tensor(np.array([next(prompts)], np.int64))
        result = pipeline.generate(ids, max_new_tokens=case.new_tokens + 1, ignore_eos=True, do_sample=False)
        metrics = result.perf_metrics
        marks = metrics.raw_metrics.m_new_token_times
        assert len(marks) == case.new_tokens + 1
        return (marks[-1] - marks[0] if case.new_tokens else metrics.get_ttft().mean) / 1e3

    return timer
