// One layer's KV pages, and RoPE on the way into them.
//
// A head's keys in a page are weights whose columns are its 16 tokens; its values are weights
// whose inputs are those tokens.

template <class F> struct Pages {
    const Op& op;
    const Attention& spec;
    const Step& step;
    const int size = spec.head_size, padded = round_up(size, PAD),
              heads = spec.first_head[spec.kv_heads];
    const int64_t half_bytes = int64_t(padded) * PAGE_TOKENS * 4 / F::INPUTS;  // keys, or values

    char* keys(int page, int kv) const {
        return spec.memory + page * spec.page_stride + kv * 2 * half_bytes;
    }
    char* values(int page, int kv) const { return keys(page, kv) + half_bytes; }

    int page_of(int row) const {
        return step.pages[step.tables[row] + step.positions[row] / PAGE_TOKENS];
    }

    char* value_line(int row, int kv) const {
        return values(page_of(row), kv) +
               step.positions[row] % PAGE_TOKENS / F::INPUTS * 4 * padded;
    }

    // Heads of the input: the queries', then the keys', then the values'.
    Range heads_of(int row, int head, int count = 1) const {
        const char* start = row_of<char>(op.in, row) + 4 * head * size;
        return {start, start + 4 * count * size};
    }

    void read_head(float* x, int row, int head) const {
        write_floats<F32>(reinterpret_cast<char*>(x), 0, row_of(op.in, row) + head * size, size);
    }

    // x has room for two padded heads.
    void read_with_rope(float* x, int row, int head, const Norm& norm) const {
        read_head(x, row, head);
        if (norm.gain) normalize(x, size, norm);
        if (!spec.rotation) return;
        const int pairs = spec.pairs, gap = spec.interleaved ? 1 : pairs,
                  stride = spec.interleaved ? 2 : 1;
        const float *cos = spec.rotation + int64_t(step.rope_rows[row]) * 2 * pairs,
                    *sin = cos + pairs;
        const auto turn = [&](auto zero, int i) LAMBDA {
            using V = decltype(zero);
            float *first = x + i * stride, *second = first + gap;
            const V a = load<V>(first), b = load<V>(second), c = load<V>(cos + i),
                    s = load<V>(sin + i);
            store(first, a * c - b * s);
            store(second, b * c + a * s);
        };
        int i = 0;
        for (; !spec.interleaved && i + W <= pairs; i += W) turn(vf{}, i);
        for (; i < pairs; i++) turn(0.f, i);
    }

    void write_kv(int row, int kv, float* x) const {
        const int page = page_of(row), token = step.positions[row] % PAGE_TOKENS;
        read_with_rope(x, row, heads + kv, spec.key_norm);
        char* column = keys(page, kv) + token * 4;
        for (int i = 0; i < padded; i += W) {
            const vf k = first_lanes(load(x + i), size - i);
            char* to = column + i / F::INPUTS * 4 * PAGE_TOKENS;
            if constexpr (F::INPUTS == 1) {
                UNROLL for (int j = 0; j < W; j++) store(to + j * 4 * PAGE_TOKENS, k[j]);
            } else if (spec.format == BF16) {
                const vh halves = to_bf16(k);
                UNROLL for (int j = 0; j < W / 2; j++)
                    store(to + j * 4 * PAGE_TOKENS,
                          load<uint32_t>(reinterpret_cast<const char*>(&halves) + 4 * j));
            } else {
                const vh halves = to_f16(k);
                UNROLL for (int j = 0; j < W; j++)
                    store(to - token % W * 2 + j / 2 * 4 * PAGE_TOKENS + j % 2 * 2 * W, halves[j]);
            }
        }
        read_head(x, row, heads + spec.kv_heads + kv);
        char* line = value_line(row, kv);
        for (int i = 0; i < padded; i += W) F::put(line + 4 * i, token % F::INPUTS, load(x + i));
    }

    void copy(Pool* pool) const {
        parallel(pool, spec.kv_heads * step.copy_count, 0, [&](int64_t task, char*) {
            const int32_t *pair = step.copies + task % step.copy_count * 2,
                          kv = task / step.copy_count;
            __builtin_memcpy(keys(pair[1], kv), keys(pair[0], kv), 2 * half_bytes);
        });
    }

    void write_all(Pool* pool) const {
        // Tokens of a page share cache lines and lanes, so one task writes them all.
        const auto boundary = [&](int64_t block) {
            int row = min<int64_t>(step.rows, block * PAGE_TOKENS);
            while (row && row < step.rows && step.tables[row] == step.tables[row - 1] &&
                   step.positions[row] % PAGE_TOKENS)
                row++;
            return row;
        };
        const int64_t blocks = ceil_div(step.rows, PAGE_TOKENS);
        parallel(pool, spec.kv_heads * blocks, 8 * padded, [&](int64_t task, char* scratch) {
            const int block = task / spec.kv_heads, kv = task % spec.kv_heads,
                      end = boundary(block + 1);
            const int first = boundary(block);
            if (first < end)
                prefetch_bytes<true>(keys(page_of(first), kv + 1),
                                     2 * half_bytes);  // for the next task
            for (int row = first; row < end; row++) {
                if (row + 2 < end && step.tables[row + 2] != step.tables[row + 1])
                    prefetch_bytes<true>(keys(page_of(row + 2), kv), half_bytes);
                prefetch_bytes(heads_of(row, heads + kv + 1).start, 4 * size);
                prefetch_bytes(heads_of(row, heads + spec.kv_heads + kv + 1).start, 4 * size);
                write_kv(row, kv, reinterpret_cast<float*>(scratch));
            }
        });
    }
};
