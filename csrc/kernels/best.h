// The best (beam, token) pairs of each group of beams.

// Offers one beam's continuations; an entry's index is beam * vocabulary + id.
bool offer_beam(TopK& top_k, const Buffer& logits, const SamplingRecord& record,
                const SamplingMetadata& metadata, uint32_t beam, float* scratch) {
    const int count = logits.width;
    const float *x = row_of(logits, record.row), base = record.score;
    const Normalizer normalizer(x, count);
    if (!normalizer.finite) return false;
    const auto make = [&](int id, float score) {
        return Entry{score, beam * count + id, normalizer.logprob(x[id])};
    };
    if (has_processors(record, metadata)) {
        apply_processors(scratch, x, count, record, metadata,
                         [&](auto y) LAMBDA { return normalizer.logprob(y); });
        top_k.scan(scratch, count, [&](vf y) LAMBDA { return y + base; }, make);
    } else if (normalizer.logprob(normalizer.top) + base >= top_k.floor()) {
        top_k.scan(x, count, [=](vf y) LAMBDA { return normalizer.logprob(y) + base; }, make);
    }
    return true;
}

void best(Pool* pool, const Buffer& logits, const SamplingMetadata& metadata, const int32_t* sizes,
          const int32_t* counts, int groups, Choice* out) {
    if (!groups) return;
    // Each group is dealt to several tasks when there are few groups, and their best entries are
    // merged.
    struct Part {
        TopK top_k;
        int first_record;
        bool finite;
    };
    const int split = ceil_div(pool_threads(pool), groups), tasks = groups * split;
    int64_t total = 0;
    for (int group = 0; group < groups; group++) total += counts[group];
    Part* parts = reinterpret_cast<Part*>(
        pool_common(pool, tasks * sizeof(Part) + total * split * sizeof(Entry)));
    Entry* entries = reinterpret_cast<Entry*>(parts + tasks);
    for (int group = 0, record = 0; group < groups; record += sizes[group++])
        for (int i = 0; i < split; i++, entries += counts[group])
            parts[group * split + i] = {{entries, counts[group]}, record, true};

    parallel(pool, tasks, 4 * round_up(logits.width, PAD), [&](int64_t task, char* scratch) {
        Part part = parts[task];
        for (int beam = task % split; beam < sizes[task / split]; beam += split)
            part.finite &=
                offer_beam(part.top_k, logits, metadata.records[part.first_record + beam], metadata,
                           beam, reinterpret_cast<float*>(scratch));
        parts[task] = part;
    });

    for (int group = 0; group < groups; out += counts[group++]) {
        Part& merged = parts[group * split];
        for (const Part* part = &merged + 1; part < &merged + split; part++) {
            merged.finite &= part->finite;
            for (int i = 0; i < part->top_k.size; i++) merged.top_k.offer(part->top_k.entries[i]);
        }
        for (int i = counts[group] - 1; i >= 0; i--) {
            out[i] = {0, merged.finite ? NONE_LEFT : NOT_FINITE, -INF, -INF};
            if (!merged.finite || i >= merged.top_k.size) continue;
            const Entry entry = merged.top_k.pop_worst();
            out[i] = {int32_t(entry.index / logits.width), int32_t(entry.index % logits.width),
                      entry.score, entry.logprob};
        }
    }
}
