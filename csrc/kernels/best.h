// The best (beam, token) pairs of each group of beams.

// Offers one beam's continuations; an entry's index is beam * vocabulary + id.
bool offer_beam(Leaders& leaders, const Buffer& logits, const Rule& rule, const Rules& rules,
                uint32_t beam, float* scratch) {
    const int count = logits.width;
    const float *x = row_of(logits, rule.row), base = rule.score;
    const Normalizer normalizer(x, count);
    if (!normalizer.finite) return false;
    const auto make = [&](int id, float score) {
        return Entry{score, beam * count + id, normalizer.logprob(x[id])};
    };
    if (has_edits(rule)) {
        edit(scratch, x, count, rule, rules, [&](auto y) LAMBDA { return normalizer.logprob(y); });
        leaders.scan(
            scratch, count, [&](vf y) LAMBDA { return y + base; }, make);
    } else if (normalizer.logprob(normalizer.top) + base >= leaders.floor()) {
        leaders.scan(
            x, count, [=](vf y) LAMBDA { return normalizer.logprob(y) + base; }, make);
    }
    return true;
}

void best(Pool* pool, const Buffer& logits, const Rules& rules, const int32_t* sizes,
          const int32_t* counts, int groups, Choice* out) {
    if (!groups) return;
    // Each group is dealt to several tasks when there are few groups, and their leaders are merged.
    struct Part {
        Leaders leaders;
        int first_rule;
        bool finite;
    };
    const int split = ceil_div(pool_threads(pool), groups), tasks = groups * split;
    int64_t total = 0;
    for (int group = 0; group < groups; group++) total += counts[group];
    Part* parts = reinterpret_cast<Part*>(
        pool_common(pool, tasks * sizeof(Part) + total * split * sizeof(Entry)));
    Entry* entries = reinterpret_cast<Entry*>(parts + tasks);
    for (int group = 0, rule = 0; group < groups; rule += sizes[group++])
        for (int i = 0; i < split; i++, entries += counts[group])
            parts[group * split + i] = {{entries, counts[group]}, rule, true};

    parallel(pool, tasks, 4 * round_up(logits.width, PAD), [&](int64_t task, char* scratch) {
        Part part = parts[task];
        for (int beam = task % split; beam < sizes[task / split]; beam += split)
            part.finite &= offer_beam(part.leaders, logits, rules.records[part.first_rule + beam],
                                      rules, beam, reinterpret_cast<float*>(scratch));
        parts[task] = part;
    });

    for (int group = 0; group < groups; out += counts[group++]) {
        Part& merged = parts[group * split];
        for (const Part* part = &merged + 1; part < &merged + split; part++) {
            merged.finite &= part->finite;
            for (int i = 0; i < part->leaders.size; i++)
                merged.leaders.offer(part->leaders.entries[i]);
        }
        for (int i = counts[group] - 1; i >= 0; i--) {
            out[i] = {0, merged.finite ? NONE_LEFT : NOT_FINITE, -INF, -INF};
            if (!merged.finite || i >= merged.leaders.size) continue;
            const Entry entry = merged.leaders.pop_worst();
            out[i] = {int32_t(entry.index / logits.width), int32_t(entry.index % logits.width),
                      entry.score, entry.logprob};
        }
    }
}
