"""Times OpenVINO GenAI's continuous batching in this process, for speed.py.

Its input is JSON: a GGUF file, prompts, their arrival times, the tokens to generate for each, the
most requests in flight, and a number of threads. It prints the seconds until the last token.
"""

import json
import sys
import time
from collections import deque

import numpy as np
import openvino
import openvino_genai as genai

CACHE_GB = 4


def seconds(
    file: str, prompts: list[list[int]], arrivals: list[float], tokens: int, most: int, threads: int
) -> float:
    scheduling = genai.SchedulerConfig()
    scheduling.cache_size = CACHE_GB
    settings = {"INFERENCE_NUM_THREADS": threads}
    pipeline = genai.ContinuousBatchingPipeline(file, scheduling, "CPU", settings)

    def add(index: int, prompt: list[int], count: int) -> object:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        return pipeline.add_request(index, openvino.Tensor(np.array([prompt], np.int64)), config)

    handles = [add(len(prompts), prompts[0][:-9:-1], 2)]  # a request lasts as long as its handle
    while pipeline.has_non_finished_requests():
        pipeline.step()
    handles.clear()
    pending, start = deque(zip(arrivals, prompts, strict=True)), time.perf_counter()

    def in_flight() -> int:
        return sum(handle.get_status() == genai.GenerationStatus.RUNNING for handle in handles)

    while pending or pipeline.has_non_finished_requests():
        while pending and pending[0][0] <= time.perf_counter() - start and in_flight() < most:
            handles.append(add(len(handles), pending.popleft()[1], tokens))
        if pipeline.has_non_finished_requests():
            pipeline.step()
    taken = time.perf_counter() - start
    assert all(len(handle.read_all()[0].generated_ids) == tokens for handle in handles)
    return taken


if __name__ == "__main__":
    print(seconds(*json.load(sys.stdin)))
