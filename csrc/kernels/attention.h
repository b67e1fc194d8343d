// RoPE, the KV write and attention over pages.
//
// A head's keys in a page are weights whose columns are its 16 tokens; its values are weights
// whose inputs are those tokens. A score is one chain over the head's channels, the softmax uses
// the exact maximum, and an output is one chain over positions. Prefill, chunked prefill, decode
// and beams therefore give the same bits.

template <class F> struct Attender {
    static constexpr int PAGE_VECTORS = PAGE_TOKENS / W;        // across a page's keys
    static constexpr int PAGE_STEPS = PAGE_TOKENS / F::INPUTS;  // down a page's values
    static constexpr int INPUT_BYTES = 4 * F::PARTS / F::INPUTS;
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

    void prefetch_head(int row, int head, int count = 1) const {
        prefetch_bytes(row_of(op.in, row) + head * size, 4 * count * size);
    }

    void read_head(float* x, int row, int head) const {
        write_floats<F32>(reinterpret_cast<char*>(x), 0, row_of(op.in, row) + head * size, size);
    }

    // x has room for two padded heads.
    void read_rotated(float* x, int row, int head, const Norm& norm) const {
        read_head(x, row, head);
        if (norm.gain) normalize(x, size, norm);
        if (!spec.rotation) return;
        const int pairs = spec.pairs, gap = spec.interleaved ? 1 : pairs,
                  stride = spec.interleaved ? 2 : 1;
        const float *cos = spec.rotation + int64_t(step.positions[row]) * 2 * pairs,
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
        read_rotated(x, row, heads + kv, spec.key_norm);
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
        char* line = values(page, kv) + token / F::INPUTS * 4 * padded;
        for (int i = 0; i < padded; i += W) F::put(line + 4 * i, token % F::INPUTS, load(x + i));
    }

    void write(Pool* pool) const {
        parallel(pool, spec.kv_heads * step.copy_count, 0, [&](int64_t task, char*) {
            const int32_t *copy = step.copies + task % step.copy_count * 2,
                          kv = task / step.copy_count;
            __builtin_memcpy(keys(copy[1], kv), keys(copy[0], kv), 2 * half_bytes);
        });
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
                prefetch_head(row, heads + kv + 1),
                    prefetch_head(row, heads + spec.kv_heads + kv + 1);
                write_kv(row, kv, reinterpret_cast<float*>(scratch));
            }
        });
    }

    // One tile and KV head. Query q is head q % group of the tile's row q / group.
    struct Work {
        int kv, group;
        const int32_t* lengths;  // positions that each query sees
        char* queries;           // [queries, padded] in the input format
        float* contexts;         // [queries, padded]
        char* scores;    // [queries, positions] fp32, then probabilities in the input format
        int64_t stride;  // of the scores
        // If a head's pages fit the cache, its values are fetched while its keys are in use, and
        // the next head's keys while its values are. Otherwise each is fetched a few pages ahead.
        bool fits_cache;
    };

    // Calls body(Constant<rows>, first query, end position) for even runs of a segment's queries.
    template <class Body>
    INLINE void for_queries(const Work& work, const Segment& segment, Body body) const {
        const int end = segment.end_query * work.group;
        int first = segment.first_query * work.group;
        for (int left = ceil_div(end - first, MR); left; left--) {
            const int count = left == 1 ? end - first : ceil_div(end - first, left);
            int longest = 0;
            for (int q = first; q < first + count; q++) longest = max(longest, work.lengths[q]);
            with_count<MR>(count,
                           [&](auto rows) LAMBDA { body(rows, first, min(longest, segment.end)); });
            first += count;
        }
    }

    // Scores against VECTORS * W positions. `later` is prefetched, a line of each vector a step.
    template <int ROWS, int VECTORS>
    __attribute__((noinline)) void score(const Work& work, int query, int position,
                                         const char* const* from, const char* const* later) const {
        vf sums[ROWS][VECTORS] = {};
        const char* at[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) at[v] = from[v];
        const int64_t stride = padded * INPUT_BYTES, to_values = work.fits_cache ? half_bytes : 0;
        multiply_add<F>(
            sums, work.queries + query * stride, stride, padded / F::INPUTS,
            [&](int64_t i, int v) LAMBDA { return at[v] + i * 4 * PAGE_TOKENS; },
            [&](int64_t i) LAMBDA {
                if (!later) return;
                UNROLL for (int v = 0; v < VECTORS; v += PAGE_VECTORS) {
                    __builtin_prefetch(at[v] + to_values + i * 4 * PAGE_TOKENS, 0, 2);
                    __builtin_prefetch(later[v] + i * 4 * PAGE_TOKENS, 0, 2);
                }
            });
        char* to = work.scores + query * work.stride + 4 * position;
        const int64_t to_stride = work.stride;
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++)
            store(to + r * to_stride + v * 4 * W, sums[r][v]);
    }

    void score_segment(const Work& work, const Segment& segment, int first_page) const {
        const int32_t* table = step.pages + segment.table;
        const int last_page = (segment.end - 1) / PAGE_TOKENS;
        for (int position = first_page * PAGE_TOKENS; position < segment.end; position += NR) {
            const char* from[2 * NV];  // these positions, and the next
            for (int v = 0; v < 2 * NV; v++)
                from[v] = keys(table[min(last_page, position / PAGE_TOKENS + v / PAGE_VECTORS)],
                               work.kv) +
                          v % PAGE_VECTORS * 4 * W;
            const char* const* later = from + NV;
            for_queries(work, segment, [&](auto rows, int query, int end) LAMBDA {
                if (position >= end) return;
                with_count<NV>(ceil_div(end - position, W), [&](auto vectors) LAMBDA {
                    score<rows.value, vectors.value>(work, query, position, from, later);
                });
                later = nullptr;
            });
        }
    }

    // Turns scores [first, end) into unnormalized probabilities, zero outside [from, to).
    INLINE float softmax(char* row, int first, int from, int to, int end) const {
        float* scores = reinterpret_cast<float*>(row);
        for (int i = first; i < from; i++) scores[i] = -INF;
        const int last = (to - 1) / W * W;
        vf most = first_lanes(load(scores + last), to - last, -INF), other = most, sum{};
        store(scores + last, most);
        int i = first;
        for (; i + W < last; i += 2 * W)
            most = larger(most, load(scores + i)), other = larger(other, load(scores + i + W));
        const float top = lane_max(larger(larger(most, other), load(scores + i))),
                    scale = spec.scale * LOG2_E;
        for (i = first; i < to; i += W) {
            const vf p = exp2<F::READS == BF16>((load(scores + i) - top) * scale);
            sum += p;
            write_vector<F::READS>(row, i, p);
        }
        for (; i < end; i += W) write_vector<F::READS>(row, i, vf{});
        return lane_sum(sum);
    }

    // Continues channels [channel, channel + VECTORS * W) over positions [first, end).
    template <int ROWS, int VECTORS>
    __attribute__((noinline)) void weigh(const Work& work, int query, int channel,
                                         const Segment& segment, int first, int end) const {
        const int32_t* table = step.pages + segment.table;
        const bool prefetch = query == segment.first_query * work.group;
        const int64_t line = padded, stride = work.stride;
        float* contexts = work.contexts + query * line + channel;
        vf sums[ROWS][VECTORS];
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] =
            load(contexts + r * line + v * W);
        for (int position = first; position < end; position += PAGE_TOKENS) {
            const char* from = values(table[position / PAGE_TOKENS], work.kv) + 4 * channel;
            const char* later =
                work.fits_cache
                    ? from + half_bytes
                    : values(table[min(position + 4 * PAGE_TOKENS, segment.end - 1) / PAGE_TOKENS],
                             work.kv) +
                          4 * channel;
            multiply_add<F>(
                sums, work.scores + query * stride + position * INPUT_BYTES, stride,
                min<int>(PAGE_STEPS, ceil_div(end - position, F::INPUTS)),
                [&](int64_t i, int v) LAMBDA { return from + (i * line + v * W) * 4; },
                [&](int64_t i) LAMBDA {
                    if (!prefetch) return;
                    UNROLL for (int at = 0; at < VECTORS * W; at += 16)
                        __builtin_prefetch(later + (i * line + at) * 4, 0, 2);
                });
        }
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++)
            store(contexts + r * line + v * W, sums[r][v]);
    }

    void weigh_segment(const Work& work, const Segment& segment, int first_page) const {
        constexpr int BLOCK = 8 * PAGE_TOKENS;  // these values stay in the first-level cache
        for (int position = first_page * PAGE_TOKENS; position < segment.end; position += BLOCK)
            for_queries(work, segment, [&](auto rows, int query, int end) LAMBDA {
                for (int channel = 0; channel < padded && position < end; channel += NR)
                    with_count<NV>((padded - channel) / W, [&](auto vectors) LAMBDA {
                        weigh<rows.value, vectors.value>(work, query, channel, segment, position,
                                                         min(end, position + BLOCK));
                    });
            });
    }

    void attend(Pool* pool, const Tiling& tiling) const {
        int most = 0;
        for (int kv = 0; kv < spec.kv_heads; kv++)
            most = max(most, tiling.most_rows * (spec.first_head[kv + 1] - spec.first_head[kv]));
        most = round_up(most, PAD);
        const int64_t stride = 4 * (round_up(tiling.longest, 2 * PAD) + PAD);  // odd in cache lines
        const size_t scratch_bytes = most * (stride + 8 * padded + 8) + 8 * padded;
        parallel(pool, int64_t(spec.kv_heads) * tiling.count, scratch_bytes,
                 [&](int64_t task, char* scratch) {
                     // Related tiles take a head in turn, while its pages are in cache.
                     const Tile& near = tiling.tiles[task / spec.kv_heads];
                     const int place = task - int64_t(near.first_relative) * spec.kv_heads;
                     const Tile& tile = tiling.tiles[near.first_relative + place % near.relatives];
                     const int kv = place / near.relatives, head = spec.first_head[kv];
                     const int group = spec.first_head[kv + 1] - head, count = tile.count * group;
                     float *x = reinterpret_cast<float*>(scratch), *sums = x + 2 * padded,
                           *contexts = sums + 2 * most;
                     int32_t* lengths = reinterpret_cast<int32_t*>(sums + most);
                     char* queries = reinterpret_cast<char*>(contexts + most * padded);
                     const auto oldest = [&](int length) {
                         return spec.window ? max(0, length - spec.window) : 0;
                     };

                     const RowWriter all(op.out, head * size, group * size);
                     for (int r = 0; r < tile.count; r++)
                         prefetch_head(tile.rows[r], head, near.relatives == 1 ? 2 * group : group);
                     int shortest = tiling.longest, longest = 0;
                     for (int r = 0, q = 0; r < tile.count; r++)
                         for (int member = 0; member < group; member++, q++) {
                             lengths[q] = step.positions[tile.rows[r]] + 1;
                             shortest = min(shortest, lengths[q]),
                             longest = max(longest, lengths[q]);
                             read_rotated(x, tile.rows[r], head + member, spec.query_norm);
                             write_floats<F::READS>(queries, q * padded, x, size);
                         }
                     const Work work{kv,       group,
                                     lengths,  queries,
                                     contexts, queries + 4 * most * padded,
                                     stride,   longest / PAGE_TOKENS * half_bytes <= 256 << 10};
                     const int first_page = oldest(shortest) / PAGE_TOKENS;
                     const Segment *first = tiling.segments + tile.first_segment,
                                   *end = tiling.segments + tile.end_segment;
                     for (const Segment* s = first; s < end; s++)
                         score_segment(work, *s, max(first_page, s->first_page));
                     for (int q = 0; q < count; q++)
                         sums[q] = softmax(work.scores + q * stride, first_page * PAGE_TOKENS,
                                           oldest(lengths[q]), lengths[q], longest);
                     for (int r = 0; r < tile.count; r++) all.prepare(tile.first + r);
                     __builtin_memset(contexts, 0, 4 * count * padded);
                     for (const Segment* s = first; s < end; s++)
                         weigh_segment(work, *s, max(first_page, s->first_page));
                     for (int member = 0; member < group; member++) {
                         const RowWriter write(op.out, (head + member) * size, size);
                         for (int r = 0, q = member; r < tile.count; r++, q += group) {
                             float* context = contexts + q * padded;
                             const float inverse = 1 / sums[q];
                             for (int i = 0; i < padded; i += W)
                                 store(context + i, load(context + i) * inverse);
                             write(tile.first + r, context);
                         }
                     }
                 });
    }
};

void attention(Pool* pool, const Op& op, const Step& step, const Tiling& tiling) {
    with_float_format(op.attention.format, [&](auto f) {
        const Attender<decltype(f)> attender{op, op.attention, step};
        attender.write(pool);
        attender.attend(pool, tiling);
    });
}
