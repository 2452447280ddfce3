import time

import torch
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

STEP_S, SEQUENCE_S, TOKEN_S = 20e-3, 0.15e-3, 0.12e-3  # slow enough for two cores to keep up
ANSWER_TOKEN = 300


class Pending(AsyncModelRunnerOutput):
    def __init__(self, ready_at, output):
        self.ready_at, self.output = ready_at, output

    def get_output(self):
        time.sleep(max(self.ready_at - time.monotonic(), 0))
        return self.output


class EmulatedWorker(WorkerBase):
    def init_device(self):
        self.prompt_tokens, self.busy_until = {}, 0.0

    def do_nothing(self, *args, **kwargs):
        pass

    load_model = initialize_from_config = reset_mm_cache = do_nothing

    def get_kv_cache_spec(self):
        """A token takes 1 KiB."""
        return {
            "layer": FullAttentionSpec(block_size=16, num_kv_heads=1, head_size=256, dtype=torch.bfloat16)
        }

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self):
        return ("generate",)

    def execute_model(self, step):
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        new, running, scheduled = (
            step.scheduled_new_reqs,
            step.scheduled_cached_reqs,
            step.num_scheduled_tokens,
        )
        self.prompt_tokens |= {each.req_id: len(each.prompt_token_ids) for each in new}
        members = [
            *((each.req_id, each.num_computed_tokens, 0) for each in new),
            *zip(running.req_ids, running.num_computed_tokens, running.num_output_tokens, strict=True),
        ]
        sampled = {
            name: [ANSWER_TOKEN] * (computed + scheduled[name] >= self.prompt_tokens[name] + produced)
            for name, computed, produced in members
        }
        took = STEP_S + SEQUENCE_S * len(members) + TOKEN_S * step.total_num_scheduled_tokens
        self.busy_until = max(self.busy_until, time.monotonic()) + took
        places = {name: place for place, name in enumerate(sampled)}
        self.pending = Pending(self.busy_until, ModelRunnerOutput([*sampled], places, [*sampled.values()]))
        return None  # vLLM then asks for the tokens

    def sample_tokens(self, grammar_output):
        return self.pending
