"""The state that outlives a step."""

from gpt3dist.model.layout import Shard
from gpt3dist.ops.interface import Backend, KVShape


def kv_shape(shard: Shard) -> KVShape:
    return KVShape(len(shard.layers), len(shard.kv_heads), shard.config.head_size)


class InferenceParams:
    """One rank's KV memory, in pages that are touched only when used."""

    def __init__(self, shard: Shard, ops: Backend, pages: int) -> None:
        self.pages = pages
        self.kv_memory = ops.kv_memory(kv_shape(shard), pages)
