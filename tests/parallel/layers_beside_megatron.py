"""Run under torchrun: our layers and megatron-core's, from one seed, at degrees 1 and 2."""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel
from torch.testing import assert_close

from gpt3dist.parallel import layers
from gpt3dist.parallel.cross_entropy import vocab_parallel_cross_entropy

INIT = torch.nn.init.normal_
BOTH = (False, True)


def pair(kind, sizes, group, sequence_parallel=False, **options):
    config = ModelParallelConfig(
        tensor_model_parallel_size=group.size(),
        use_cpu_initialization=True,
        sequence_parallel=sequence_parallel,
    )
    torch.manual_seed(0)
    theirs = getattr(tensor_parallel, kind)(*sizes, config=config, init_method=INIT, **options)
    torch.manual_seed(0)
    if sequence_parallel:
        options["sequence_parallel"] = True
    ours = getattr(layers, kind)(*sizes, tp_group=group, init_method=INIT, **options)
    if getattr(ours, "bias", None) is not None:
        theirs.bias.data.copy_(ours.bias.data.normal_())
    return ours, theirs


def results(layer, x):
    """Outputs and every gradient."""
    x = x.clone().requires_grad_(x.is_floating_point())
    output = layer(x)
    y, bias = output if isinstance(output, tuple) else (output, None)
    (y if bias is None else y + bias).sin().sum().backward()
    return [output, x.grad, {name: p.grad for name, p in layer.named_parameters()}]


def compare(group):
    tp, rank = group.size(), group.rank()
    torch.manual_seed(1)
    x, ids = torch.randn(4, 3, 8), torch.randint(12, (4, 3))
    for bias, skip, whole, split in itertools.product(BOTH, BOTH, BOTH, BOTH[:tp]):
        if whole and split:
            continue
        options = {"bias": bias, "skip_bias_add": skip, "sequence_parallel": split}
        if not (whole and skip and bias):  # a gathered output does not fit this rank's bias
            column = pair("ColumnParallelLinear", (8, 6), group, gather_output=whole, **options)
            got, want = (results(layer, x.chunk(tp)[rank] if split else x) for layer in column)
            assert_close(got, want)
            yield "column"
        row = pair("RowParallelLinear", (8, 6), group, input_is_parallel=not whole, **options)
        got, want = (results(layer, x if whole else x.chunk(tp, -1)[rank]) for layer in row)
        if split and bias:  # Megatron's training loop does this later
            dist.all_reduce(want[2]["bias"], group=group)
        assert_close(got, want)
        yield "row"
    assert_close(*(results(layer, ids) for layer in pair("VocabParallelEmbedding", (12, 8), group)))
    yield "embedding"
    logits = (30 * torch.randn(4, 3, 12)).chunk(tp, -1)[rank]
    ours, theirs = (logits.clone().requires_grad_() for _ in range(2))
    got = vocab_parallel_cross_entropy(ours, ids, group)
    want = tensor_parallel.vocab_parallel_cross_entropy(theirs.clone(), ids)
    (got.sum() + want.sum()).backward()
    assert_close((got, ours.grad), (want, theirs.grad))
    yield "loss"


torch.cuda.current_device = lambda: "cpu"  # where megatron-core allocates its buffers
dist.init_process_group("gloo")
compared = set()
for degree in (1, 2):
    parallel_state.initialize_model_parallel(degree)
    group = parallel_state.get_tensor_model_parallel_group()
    compared |= {f"{kind} {degree}" for kind in compare(group)}
    parallel_state.destroy_model_parallel()
assert layers.ColumnParallelLinear(4, 6).weight.shape == (3, 4)  # the default group is the world
Path(sys.argv[1], str(dist.get_rank())).write_text("\n".join(compared))
dist.destroy_process_group()
