"""The cost model: how long a batch takes. Everything that times a step does it through this module."""

from typing import NamedTuple

from taillens_diagnosis.simulator.compiled import compiled


class Costs(NamedTuple):
    """Times, in the workload's unit."""

    step: float
    sequence: float  # per request in the step
    context_token: float  # per token of KV cache that a decoding request reads
    prefill_token: float
    attention: float  # per pair of a prefilled token and one before it
    decode_launch: float  # on the CPU
    prefill_launch: float
    eager_launch: float  # added to that in a step too large for a CUDA graph
    frontend_overhead: float  # from the API server to the engine core and back, with nothing in the way
    prefill_overlap: float = 0.0  # the part of `step` that a prefill hides: weights load while it computes
    experts: float = 0.0  # to read the weights of all experts, beyond those that one token needs
    launch_sequence: float = 0.0  # added to the launch of a prefill, per request that decodes in that step

    def scaled(self, factor: float) -> "Costs":
        """With steps that take `factor` times as long."""
        return Costs(*(float(cost * factor) for cost in self))._replace(
            frontend_overhead=self.frontend_overhead
        )


@compiled
def gpu_time(
    costs: Costs, half_read_at: float, sequences: float, context: float, prefill_tokens: float, pairs: float
) -> float:
    """Of one step. `context` is summed over the requests that decode, and `pairs` over those that prefill.

    In a mixture of experts each token picks a few at random, so the share that a step reads levels off.
    """
    prefill = prefill_tokens * costs.prefill_token
    read = 1 - 0.5 ** ((sequences + prefill_tokens - 1) / half_read_at) if costs.experts else 0.0
    return float(
        costs.step
        + costs.experts * read
        + costs.sequence * sequences
        + costs.context_token * context
        + max(prefill - costs.prefill_overlap, 0.0)
        + costs.attention * pairs
    )


@compiled
def attention_pairs(tokens: float, before: float) -> float:
    """In a chunk of so many tokens, which follows so many of its prompt."""
    return tokens * (before + tokens / 2)


@compiled
def launch_time(costs: Costs, prefill_tokens: float, eager: bool, decodes: float = 0.0) -> float:
    if not prefill_tokens:
        return costs.decode_launch
    launch = costs.prefill_launch + costs.eager_launch * eager + costs.launch_sequence * decodes
    return max(costs.decode_launch, launch)


@compiled
def step_time(launch: float, gpu: float, async_scheduling: bool) -> float:
    """Among steps that are all alike."""
    return max(launch, gpu) if async_scheduling else launch + gpu
