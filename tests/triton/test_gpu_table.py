from gpt3dist.bench.gpu_table import tables


def test_the_threshold_ends_before_the_first_loss_on_any_layer():
    figures = {"small batch rows": 16}
    for layer, kernel_times in {"a": (1, 1, 1, 1), "b": (1, 1, 3, 1)}.items():
        for rows, time in zip((1, 8, 16, 32), kernel_times, strict=True):
            figures[f"matmul/{layer}/{rows}/kernel"] = time
            figures[f"matmul/{layer}/{rows}/cuBLAS"] = 2
    assert "these times suggest 8." in tables(figures)


def test_a_lead_needs_both_baselines_and_is_over_the_faster():
    figures = {"gpt3dist/decode": 0.1, "dynamic/decode": 0.9}
    assert "| 900.0 ms | not measured | not measured | 2x |" in tables(figures)
    assert "| 300.0 ms | 3.0x | 2x |" in tables(figures | {"static/decode": 0.3})
