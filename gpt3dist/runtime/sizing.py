"""How much memory the ranks need, worked out from shapes alone."""

import dataclasses

from gpt3dist.errors import Argument, ArgumentError, ArgumentMemoryError
from gpt3dist.generation.capacity import Capacity
from gpt3dist.model.config import GPT3Config
from gpt3dist.model.layout import Shard
from gpt3dist.ops.capabilities import CAPABILITIES
from gpt3dist.ops.plan import PAGE_TOKENS
from gpt3dist.runtime.host import free_memory
from gpt3dist.runtime.placement import device_of, gpus, shard_of
from gpt3dist.runtime.settings import CPU_KV_SHARE, GPU_KV_SHARE, MAX_RANKS, RankInfo, Settings

_MOST_PAGES = 1 << 22  # 67 million tokens; a tiny model would otherwise get billions
_GPU_WORKSPACE = 3 << 30  # activations, logits, graphs and library buffers of one rank


def size_text(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.2f} MiB"


def shards(settings: Settings, config: GPT3Config) -> list[Shard]:
    tp, pp = settings.tp, settings.pp
    return [Shard(config, tp, rank, pp, stage) for stage in range(pp) for rank in range(tp)]


def weight_bytes(settings: Settings, shard: Shard) -> int:
    """Bytes of this shard's weights; `auto` values must be resolved."""
    return shard.weight_bytes(CAPABILITIES[settings.backend], settings.dtype, settings.quantize)


def page_bytes(settings: Settings, shard: Shard) -> int:
    """Bytes of this shard's part of a KV page."""
    backend = CAPABILITIES[settings.backend]
    return backend.page_bytes(shard.kv_shape, settings.dtype, settings.quantize)


def plan_capacity(settings: Settings, config: GPT3Config, info: RankInfo) -> Capacity:
    """Size the KV cache from what is free now, before this host's ranks load their shards."""
    if settings.device == "cpu":
        free, ranks, place, share = free_memory(), info.host_ranks, "this host", CPU_KV_SHARE
    else:
        import torch

        torch.cuda.empty_cache()  # an earlier Generator's memory
        free = torch.cuda.mem_get_info(device_of(settings, info.local_rank))[0]
        # The ranks on this rank's GPU. The first GPU has the most, and the largest shards.
        count = len(gpus(settings.device))
        ranks = info.host_ranks[info.local_rank % count :: count]
        place, share = "a GPU", GPU_KV_SHARE
        free -= min(free // 2, len(ranks) * _GPU_WORKSPACE)
    sharing = [shard_of(settings, config, rank) for rank in ranks]
    weights = sum(weight_bytes(settings, shard) for shard in sharing)
    if weights > free:
        raise MemoryError(
            f"the model needs {size_text(weights)} on {place}, which has {size_text(free)} free; "
            + _remedy(settings, config, free)
        )
    page = sum(page_bytes(settings, shard) for shard in sharing)
    wanted = settings.kv_memory
    size = wanted if isinstance(wanted, int) else int((wanted or share) * (free - weights))
    if size > free - weights:
        raise ArgumentMemoryError(
            Argument("kv_memory"),
            f" is {size_text(size)}, but {place} has only {size_text(free - weights)} "
            "free beside the weights",
        )
    if size < page:
        raise ArgumentError(
            Argument("kv_memory"),
            f" is {size:,} bytes, less than one page of {PAGE_TOKENS} tokens ({page:,})",
        )
    # Sequences and prompt tokens in a step. More would add latency but little throughput.
    batch, prefill = (256, 512) if settings.device == "cpu" else (1024, 4096)
    return Capacity(min(size // page, _MOST_PAGES), page, batch, prefill, settings.pp)


def _remedy(settings: Settings, config: GPT3Config, free: int) -> str:
    if settings.device != "cpu":
        for tp in range(1, MAX_RANKS // settings.pp + 1):
            wider = dataclasses.replace(settings, tp=tp)
            if weight_bytes(wider, Shard(config, tp, 0, settings.pp, 0)) < 0.9 * free:
                return f"the smallest tp that fits, with a GPU for each rank, is {tp}"
    smaller = "" if settings.quantize else "use --quantize int8, or "
    return f"{smaller}spread it over several hosts with torchrun"
