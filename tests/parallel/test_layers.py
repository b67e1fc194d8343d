"""The parallel layers by themselves."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from parallel.thread_ranks import on_ranks
from runtime.launching import output_of
from torch.testing import assert_close

from gpt3dist.parallel.cross_entropy import vocab_parallel_cross_entropy
from gpt3dist.parallel.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from gpt3dist.parallel.partition import Partition


def test_layers_match_megatron_core(tmp_path):
    script = Path(__file__).with_name("layers_beside_megatron.py")
    output_of(2, script, tmp_path)
    kinds = {f"{kind} {tp}" for kind in ("column", "row", "embedding", "loss") for tp in (1, 2)}
    for rank in "01":
        assert set((tmp_path / rank).read_text().splitlines()) == kinds


def noise(tensor):
    return tensor.normal_(generator=torch.Generator().manual_seed(tensor.numel()))


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("ids", "inner", "rows"), [(7, 5, 4), (2, 2, 1)])
def test_uneven_and_empty_shards_match_plain_torch(ids, inner, rows, split):
    tokens = torch.arange(rows * 2).view(rows, 2) % ids
    shapes = [(ids, 3), (inner, 3), (3, inner), (ids, 3)]
    table, up, down, head = (noise(torch.empty(shape)).requires_grad_() for shape in shapes)
    want = F.cross_entropy(((table[tokens] @ up.T).tanh() @ down.T @ head.T).mT, tokens)
    want.backward()

    def check(group):
        def own(whole, dim):
            return whole.split(Partition(whole.shape[dim], 3).sizes, dim)[group.rank]

        shared = {"tp_group": group.process_group, "init_method": noise}
        stack = [
            VocabParallelEmbedding(ids, 3, **shared),
            ColumnParallelLinear(3, inner, **shared),
            RowParallelLinear(inner, 3, sequence_parallel=split, **shared),
            ColumnParallelLinear(3, ids, sequence_parallel=split, **shared),
        ]
        x, _ = stack[1](stack[0](tokens))
        x, _ = stack[2](x.tanh())
        loss = vocab_parallel_cross_entropy(stack[3](x)[0], tokens, group).mean()
        loss.backward()
        grads = [own(w.grad, int(w is down)) for w in (table, up, down, head)]
        assert_close((loss, [layer.weight.grad for layer in stack]), (want, grads))

    on_ranks(3, check)


def test_an_id_that_no_rank_holds_is_refused():
    with pytest.raises(ValueError, match="from 0 to 4, but one is 5"):
        VocabParallelEmbedding(5, 3)(torch.tensor([1, 5]))


def test_collectives_take_strided_uneven_and_empty_tensors():
    def check(group):
        sizes, strided = [2, 0, 1], torch.full((2, 3), group.rank + 1.0).T
        group.all_reduce(strided)
        gathered = group.all_gather(torch.full((1, sizes[group.rank]), group.rank), sizes, 1)
        return strided.unique().tolist(), gathered.tolist(), group.capturable

    assert on_ranks(3, check) == [([6.0], [[0, 0, 2]], False)] * 3
