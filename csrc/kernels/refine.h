// Recomputing a draft's best logits with the real head, which is where its errors matter.

void refine(Pool* pool, const Op& op, int rows) {
    constexpr int COUNT = 32;
    struct Best {
        Entry entries[COUNT];
        int size;
    };
    const int width = op.matrix.inputs;
    Best* best = reinterpret_cast<Best*>(pool_common(pool, rows * sizeof(Best)));
    parallel(pool, rows, 0, [&](int64_t row, char*) {
        TopK top_k{best[row].entries, COUNT};
        top_k.scan(row_of(op.out, row), op.out.width);
        best[row].size = top_k.size;
    });
    parallel(pool, rows * COUNT, 4 * round_up(width, PAD), [&](int task, char* scratch) {
        const int row = task / COUNT;
        if (task % COUNT >= best[row].size) return;
        const int id = best[row].entries[task % COUNT].index;
        const float* x = row_of(op.in, row);
        float* weights = reinterpret_cast<float*>(scratch);
        read_column(weights, op.matrix, id);
        vf sum{};
        for (int i = 0; i < width; i += W)
            sum += first_lanes(load(weights + i) * load(x + i), width - i);
        row_of(op.out, row)[id] = lane_sum(sum) + (op.bias ? op.bias[id] : 0);
    });
}
