// One task of attention: what it covers, its partial results and its scratch memory.

// One tile, KV head and KV split. Query q is head q % group of the tile's row q / group.
// Positions and pages count from the start of the KV split.
struct Work {
    const Tile* tile;
    const Segment* segments;
    int kv, head, group, queries;
    int base = 0;    // the KV split's first position
    int first_page;  // that any query's window reaches
    int shortest, longest;

    // The first KV split of the tile that a query sees.
    Work(const Attention& spec, const Tiling& tiling, const Tile& tile, int kv)
        : tile(&tile),
          segments(tiling.segments),
          kv(kv),
          head(spec.first_head[kv]),
          group(spec.first_head[kv + 1] - head),
          queries(tile.count * group),
          first_page(spec.window ? max(0, tile.shortest - spec.window) / PAGE_TOKENS : 0),
          shortest(tile.shortest),
          longest(tile.longest) {
        skip(max(tile.from, first_page * PAGE_TOKENS / KV_SPLIT * KV_SPLIT));
    }

    void skip(int positions) {
        base += positions, shortest -= positions, longest -= positions;
        first_page = max(0, first_page - positions / PAGE_TOKENS);
    }

    const Segment* begin() const { return segments + tile->first_segment; }
    const Segment* end() const { return segments + tile->end_segment; }
    int start_of(const Segment& segment) const {
        return max(first_page * PAGE_TOKENS, segment.first_page * PAGE_TOKENS - base);
    }
    int end_of(const Segment& segment) const { return min(segment.end - base, KV_SPLIT); }
    int table_of(const Segment& segment) const { return segment.table + base / PAGE_TOKENS; }
};

// A tile's unnormalized attention over one KV split, or several that have been joined.
struct PartialSoftmax {
    int queries, padded;
    float* contexts;  // [queries, padded]: the values, weighted by unnormalized probabilities
    float* maxima;    // [queries]: the largest score
    float* sums;      // [queries]: of those probabilities; 0 if the query saw nothing

    static size_t bytes(int queries, int padded) {
        return round_up(4 * queries * (padded + 2), 64);
    }

    PartialSoftmax(char* memory, int queries, int padded)
        : queries(queries),
          padded(padded),
          contexts(reinterpret_cast<float*>(memory)),
          maxima(contexts + queries * padded),
          sums(maxima + queries) {}

    // `scale` turns scores into powers of two.
    void join(const PartialSoftmax& later, float scale) const {
        for (int q = 0; q < queries; q++) {
            if (later.sums[q] == 0) continue;
            const float top = max(maxima[q], later.maxima[q]);
            const vf mine = exp2(splat((maxima[q] - top) * scale)),
                     theirs = exp2(splat((later.maxima[q] - top) * scale));
            maxima[q] = top, sums[q] = sums[q] * mine[0] + later.sums[q] * theirs[0];
            for (int i = q * padded; i < (q + 1) * padded; i += W)
                store(contexts + i, load(contexts + i) * mine + load(later.contexts + i) * theirs);
        }
    }
};

// A thread's memory for one task.
struct Scratch {
    Range* ranges;      // what it fetches
    int32_t* lengths;   // [queries]: the end of the positions that each sees
    float* head;        // room for two padded heads
    char* queries;      // [queries, padded] in the input format
    char* partials[2];  // PartialSoftmax: of the KV splits so far, and of the next
    char* scores;       // [queries, positions] fp32, then probabilities in the input format
    int64_t stride;     // of the scores
    size_t bytes = 0;

    Scratch(char* memory, const Tiling& tiling, int padded)
        : stride(4 *
                 (round_up(min(tiling.longest, KV_SPLIT), 2 * PAD) + PAD)) {  // odd in cache lines
        const auto take = [&](auto*& part, size_t size) {
            __builtin_memcpy(&part, &memory, sizeof memory);
            size = round_up(size, 64), bytes += size;
            if (memory) memory += size;
        };
        const int most_queries = tiling.most_queries;
        take(ranges, sizeof(Range) * (3 * tiling.most_pages + 5 * tiling.most_rows));
        take(lengths, 4 * most_queries), take(head, 8 * padded);
        take(queries, 4 * most_queries * padded);
        for (char*& part : partials) take(part, PartialSoftmax::bytes(most_queries, padded));
        take(scores, most_queries * stride);
    }
};
