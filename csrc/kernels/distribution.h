// A row of logits: its normalizer, its logits processors, and its best entries without a sort.

// Calls body(index, values) over x[0, count), with `padding` in the lanes past the end.
template <class Body> INLINE void for_vectors(const float* x, int count, float padding, Body body) {
    int i = 0;
    for (; i + W <= count; i += W) body(i, load(x + i));
    if (i < count) body(i, first_lanes(load(x + i), count - i, padding));
}

float largest(const float* x, int count) {
    vf most = splat(-INF);
    for_vectors(x, count, -INF, [&](int, vf values) LAMBDA { most = larger(most, values); });
    return lane_max(most);
}

// The first index whose value is at least `least`; there must be one.
int first_at_least(const float* x, float least) {
    int i = 0;
    while (!any_at_least(load(x + i), splat(least))) i += W;
    while (!(x[i] >= least)) i++;
    return i;
}

struct Normalizer {
    float top, log_sum = 0;
    bool finite;

    Normalizer(const float* x, int count, bool with_sum = true) {
        vf most = splat(-INF), sum{};
        vi size{};
        for_vectors(x, count, x[0], [&](int, vf values) LAMBDA {
            most = larger(most, values), size = max(size, size_bits(values));
        });
        finite = lane_max(size) < 0x7f800000;
        const float shift = top = lane_max(most);
        if (!with_sum) return;
        for_vectors(x, count, -INF, [&](int, vf values) LAMBDA { sum += exp(values - shift); });
        log_sum = __builtin_logf(lane_sum(sum));
    }
    template <class V> INLINE V logprob(V logit) const { return logit - top - log_sum; }
};

// The first of the biases whose record is `index` or a later one.
int first_bias(const SamplingMetadata& metadata, int index) {
    int low = 0, high = metadata.bias_count;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        metadata.biases[middle].record < index ? low = middle + 1 : high = middle;
    }
    return low;
}

bool has_processors(const SamplingRecord& record, const SamplingMetadata& metadata) {
    const int index = &record - metadata.records;
    return first_bias(metadata, index) < first_bias(metadata, index + 1) || record.mask >= 0 ||
           record.seen[0] < record.seen[1] || record.banned[0] < record.banned[1] ||
           record.allowed[0] < record.allowed[1];
}

// Writes value(logit) with the record's logits processors to `out`; excluded ids get minus
// infinity.
template <class Value>
void apply_processors(float* out, const float* x, int count, const SamplingRecord& record,
                      const SamplingMetadata& metadata, Value value) {
    const auto for_ids = [&](const int32_t* range, auto body) {
        for (int i = range[0]; i < range[1]; i++) body(metadata.ids[i]);
    };
    const bool listed = record.allowed[0] < record.allowed[1];
    for (int i = 0; i < count; i += W) store(out + i, listed ? splat(-INF) : value(load(x + i)));
    for_ids(record.allowed, [&](int id) { out[id] = value(x[id]); });
    for_ids(record.seen, [&](int id) {
        const float y = value(x[id]);
        if (out[id] > -INF)
            out[id] = min(y < 0 ? y * record.penalty : y / record.penalty, __FLT_MAX__);
    });
    const int index = &record - metadata.records, end = first_bias(metadata, index + 1);
    for (int i = first_bias(metadata, index); i < end; i++)
        out[metadata.biases[i].id] += metadata.biases[i].value;
    for_ids(record.banned, [&](int id) { out[id] = -INF; });
    if (record.mask < 0) return;
    const uint32_t* mask = metadata.masks + record.mask * ceil_div(count, 32);
    for (int i = 0; i < count; i += W) {
        const vi bits = splat(int32_t(mask[i / 32] >> i % 32)) >> lanes() & 1;
        store(out + i, bits != 0 ? load(out + i) : splat(-INF));
    }
}

struct Entry {
    float score;
    uint32_t index;
    float logprob;

    bool worse_than(const Entry& other) const {
        return score < other.score || (score == other.score && index > other.index);
    }
};

// The best `capacity` entries offered so far, as a heap with the worst on top.
struct TopK {
    Entry* entries;
    int capacity, size = 0;

    // No lower score can enter.
    float floor() const { return size < capacity ? -__FLT_MAX__ : entries[0].score; }

    void offer(const Entry& entry) {
        if (size == capacity) {
            if (entries[0].worse_than(entry)) sink(entry);
            return;
        }
        int at = size++;
        for (; at && entry.worse_than(entries[(at - 1) / 2]); at = (at - 1) / 2)
            entries[at] = entries[(at - 1) / 2];
        entries[at] = entry;
    }

    Entry pop_worst() {
        const Entry worst = entries[0];
        sink(entries[--size]);
        return worst;
    }

    // Offers make(id, score(x[id])) for the ids that can still enter.
    template <class Score, class Make>
    INLINE void scan(const float* x, int count, Score score, Make make) {
        vf least = splat(floor());
        for_vectors(x, count, -INF, [&](int i, vf values) LAMBDA {
            const vf scores = score(values);
            if (__builtin_expect(!any_at_least(scores, least), 1)) return;
            for (int lane = 0; lane < W; lane++)
                if (scores[lane] >= least[0]) offer(make(i + lane, scores[lane]));
            least = splat(floor());
        });
    }

    void scan(const float* x, int count) {
        scan(
            x, count, [](vf y) LAMBDA { return y; },
            [](int id, float y) { return Entry{y, uint32_t(id), 0}; });
    }

private:
    void sink(Entry entry) {
        int at = 0;
        for (int child = 1; child < size; at = child, child = 2 * at + 1) {
            child += child + 1 < size && entries[child + 1].worse_than(entries[child]);
            if (!entries[child].worse_than(entry)) break;
            entries[at] = entries[child];
        }
        entries[at] = entry;
    }
};

void logprobs(Pool* pool, const Buffer& logits, const int32_t* rows, const int32_t* tokens,
              int count, float* out) {
    parallel(pool, count, 0, [&](int64_t i, char*) {
        const float* x = row_of(logits, rows[i]);
        const Normalizer normalizer(x, logits.width);
        out[i] = normalizer.finite ? normalizer.logprob(x[tokens[i]]) : __builtin_nanf("");
    });
}
