// Recomputing a draft's best logits with the real head, which is where its errors matter.

void refine(Pool* pool, const Op& op, int rows) {
    constexpr int COUNT = 32;
    struct Best {
        Entry entries[COUNT];
        int size;
    };
    Best* best = reinterpret_cast<Best*>(pool_common(pool, rows * sizeof(Best)));
    parallel(pool, rows, 0, [&](int64_t row, char*) {
        Leaders leaders{best[row].entries, COUNT};
        leaders.scan(row_of(op.out, row), op.out.width);
        best[row].size = leaders.size;
    });
    parallel(pool, rows * COUNT, 0, [&](int task, char*) {
        const int row = task / COUNT;
        if (task % COUNT >= best[row].size) return;
        const int id = best[row].entries[task % COUNT].index;
        const float* x = row_of(op.in, row);
        vf sum{};
        unpack(op.matrix, id / W * W,
               [&](int input, vf weights) LAMBDA { sum += weights * x[input]; });
        row_of(op.out, row)[id] = sum[id % W] + (op.bias ? op.bias[id] : 0);
    });
}
