// Small operators between the matmuls, on plain fp32 rows.

// out = function(in) for each element. Long rows, such as logits, are split over threads.
template <class Function> void map_elements(Pool* pool, const Op& op, int rows, Function function) {
    constexpr int SPAN = 4096;
    const int width = op.in.width, spans = ceil_div(width, SPAN);
    for_rows(pool, 0, rows * spans, min(width, SPAN), [&](int task, float*) {
        const int row = task / spans, first = task % spans * SPAN;
        const float *x = row_of(op.in, row);
        float* out = row_of(op.out, row);
        for (int i = first, end = min(width, first + SPAN); i < end; i += W)
            store(out + i, function(load(x + i)));
    });
}

// Leaves the sum of squares of each head that this rank counts, and zero for the others' heads. The
// all-reduce then adds only zeros, so its result has the same bits at any degree.
void head_squares(Pool* pool, const Op& op, int rows) {
    const HeadsNorm& heads = op.heads;
    const int size = op.attention.head_size;
    for_rows(pool, 0, rows, op.in.width, [&](int row, float*) {
        const auto squares = [&](int head) {
            return sum_over(row_of(op.in, row) + head * size, size,
                            [](vf y) LAMBDA { return y * y; });
        };
        float* out = row_of(op.out, row);
        __builtin_memset(out, 0, 4 * round_up(op.out.width, PAD));
        for (int head = 0; head < heads.count; head++) out[heads.first + head] = squares(head);
        for (int kv = heads.copied_kv; kv < op.attention.kv_heads; kv++)
            out[heads.total + heads.first_kv + kv] = squares(heads.count + kv);
    });
}

// RMSNorm of the queries and of the keys, given all ranks' head_squares as the residual.
void norm_across_heads(Pool* pool, const Op& op, int rows) {
    const Attention& spec = op.attention;
    const int size = spec.head_size, queries = op.heads.count * size, keys = spec.kv_heads * size;
    for_rows(pool, 0, rows, op.in.width, [&](int row, float*) {
        const float *x = row_of(op.in, row), *squares = row_of(op.residual, row);
        float* out = row_of(op.out, row);
        // A part's last vector may run into the next part, which is written after it.
        const auto part = [&](int width, int heads, const Norm& norm) {
            const float sum = sum_over(squares, heads, [](vf y) LAMBDA { return y; });
            const float scale = 1 / __builtin_sqrtf(sum / (heads * size) + norm.epsilon);
            for (int i = 0; i < width; i += W)
                store(out + i, load(x + i) * scale * load(norm.gain + i));
            x += width, out += width, squares += heads;
        };
        part(queries, op.heads.total, spec.query_norm);
        part(keys, op.residual.width - op.heads.total, spec.key_norm);
        __builtin_memcpy(out, x, 4 * keys);  // the values
    });
}

void elementwise(Pool* pool, const Op& op, int rows) {
    const float limit = op.factor;
    switch (op.kind) {
        case CLAMP:
            return map_elements(pool, op, rows, [=](vf x) LAMBDA { return clamp(x, limit); });
        case SOFTCAP:
            return map_elements(pool, op, rows,
                                [=](vf x) LAMBDA { return tanh(x * (1 / limit)) * limit; });
        case HEAD_SQUARES: return head_squares(pool, op, rows);
        case NORM_ACROSS_HEADS: return norm_across_heads(pool, op, rows);
    }
}
