import numpy as np

from gpt3dist.ops.plan import Plan


def make_plan(sequences, copies=(), outputs=None, seed=0):
    """Each sequence is (first position, rows, pages). By default its last row is an output."""
    positions, tables, pages, lasts = [], [], [], []
    for first, rows, table in sequences:
        positions += range(first, first + rows)
        tables += [len(pages)] * rows
        pages += table
        lasts.append(len(positions) - 1)
    tokens = np.random.default_rng(seed).integers(0, 250, len(positions))
    outputs = lasts if outputs is None else outputs
    return Plan.build(tokens, positions, tables, outputs, pages, copies)
