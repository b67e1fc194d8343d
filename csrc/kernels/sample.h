// Drawing a token as the winner of a race: the largest probability / exponential noise.

// The hash behind `noise` in gpt3dist/ops/reference/selection.py.
INLINE vu noise_bits(uint64_t key, vi ids) {
    vu x = vu(ids);
    UNROLL for (int shift = 0; shift < 64; shift += 32) {
        x += uint32_t(key >> shift);
        x = (x ^ x >> 16) * 0x7feb352du;
        x = (x ^ x >> 15) * 0x846ca68bu;
        x ^= x >> 16;
    }
    return x;
}

struct Winner {
    int id;
    float margin;  // in logits, over the runner-up; about CLEAR_MARGIN at most
};
constexpr float CLEAR_MARGIN = 2;

// A row's weights, and where those vectors start that hold an id which could win.
struct Field {
    float* weights;
    int32_t *first, *end;
};

// `favourite` has weight 1. Noise is at least its uniform variate, so few ids need a logarithm.
Winner race(const Field& field, const Rule& rule, int favourite) {
    const float* weights = field.weights;
    const auto speed = [&](int id, uint32_t bits) {
        return weights[id] / -__builtin_log1p((bits + 0.5) * -0x1p-32);
    };
    int winner = favourite;
    double best = speed(favourite, noise_bits(rule.key, splat(favourite))[0]);
    double second = best * __builtin_exp(-min(CLEAR_MARGIN / rule.temperature, 20.f));
    for (const int32_t* start = field.first; start < field.end; start++) {
        const int i = *start;
        const vu bits = noise_bits(rule.key, lanes() + i);
        const vf needed =
            larger(to_float(vi(bits >> 8)) * float(second * 0x0.ffp-24), splat(1e-37f));
        if (__builtin_expect(!any_at_least(load(weights + i), needed), 1)) continue;
        for (int lane = 0; lane < W; lane++) {
            if (weights[i + lane] < needed[lane] || i + lane == favourite) continue;
            const double own = speed(i + lane, bits[lane]);
            second = max(second, min(own, best));
            if (own > best) best = own, winner = i + lane;
        }
    }
    return {winner, float(__builtin_log(best / second) * rule.temperature)};
}

// Keeps only the ids that rank before `id`, and returns their weight.
float keep_better(const Field& field, int id) {
    float* weights = field.weights;
    const float own = weights[id];
    vf sum{};
    for (const int32_t* start = field.first; start < field.end; start++) {
        const int i = *start;
        const vf w = load(weights + i);
        const vf kept = (w > own) | ((w == own) & (lanes() < id - i)) ? w : vf{};
        store(weights + i, kept);
        sum += kept;
    }
    return lane_sum(sum);
}

// The cut that keeps the k largest of x and their equals. A heap's time grows with k, and that of
// halving the range does not.
float top_k_cut(const float* x, int count, int k, char* spare) {
    constexpr int LARGEST_HEAP = 128;
    if (k <= LARGEST_HEAP) {
        Leaders leaders{reinterpret_cast<Entry*>(spare), k};
        leaders.scan(x, count);
        return leaders.floor();
    }
    const auto value = [](uint32_t rank) {  // of a float among all floats
        const uint32_t bits = rank >> 31 ? rank ^ 1u << 31 : ~rank;
        return load<float>(&bits);
    };
    uint32_t rank = 0;
    for (uint32_t bit = 1u << 31; bit; bit /= 2) {
        const vf least = splat(value(rank | bit));
        vi found{};
        for_vectors(x, count, -INF, [&](int, vf y) LAMBDA { found -= y >= least; });
        if (lane_sum(found) < k) continue;
        rank |= bit;
        if (lane_sum(found) == k) break;
    }
    return rank ? value(rank) : -INF;
}

// `spare` has room for an Entry for each id.
Winner draw(const float* x, int count, int favourite, const Rule& rule, float* weights,
            char* spare) {
    const float top = x[favourite], sharpness = min(1 / rule.temperature, __FLT_MAX__);
    const bool has_top_k = rule.top_k > 0 && rule.top_k < count;
    const vf least = splat(has_top_k ? top_k_cut(x, count, rule.top_k, spare) : -INF);
    vf sums{};
    const auto weigh = [&](auto cut) LAMBDA {
        for_vectors(x, count, -INF, [&, min_p = rule.min_p](int i, vf y) LAMBDA {
            if (cut && !any_at_least(y, least)) return store(weights + i, vf{});
            const vf w = exp((y - top) * sharpness), kept = !cut ? w : y >= least ? w : vf{};
            sums += kept;
            store(weights + i, !cut ? w : kept >= min_p ? kept : vf{});
        });
    };
    has_top_k || rule.min_p > 0 ? weigh(Constant<1>{}) : weigh(Constant<0>{});
    // Lighter ids are outside the nucleus even if all weigh as much; the 0.001 allows for rounding.
    // No noise makes up for a weight under 2^-40.
    const float sum = lane_sum(sums);
    const vf lightest = splat(max((0.999f - rule.top_p) * sum / count, 0x1p-40f));
    Field field{weights, reinterpret_cast<int32_t*>(spare), reinterpret_cast<int32_t*>(spare)};
    for (int i = 0; i < count; i += W)
        *field.end = i, field.end += any_at_least(load(weights + i), lightest);
    // A winner outside the nucleus drops out with all ids below it, and the race is read again.
    // The noise stays the same, so this finds the winner within the nucleus without a sort.
    for (const float nucleus = rule.top_p * sum;;) {
        const Winner winner = race(field, rule, favourite);
        if (rule.top_p >= 1 || winner.id == favourite || keep_better(field, winner.id) < nucleus)
            return winner;
    }
}

// A draft's choices hold their margins in place of log-probabilities.
void sample(Pool* pool, const Buffer& logits, const Rules& rules, bool draft, Choice* out) {
    const int count = logits.width, padded = round_up(count, PAD);
    parallel(pool, rules.count, padded * (8 + sizeof(Entry)), [&](int64_t i, char* scratch) {
        const Rule& rule = rules.records[i];
        const float *raw = row_of(logits, rule.row), *x = raw;
        float *edited = reinterpret_cast<float*>(scratch), *weights = edited + padded;
        const Normalizer normalizer(raw, count, !draft);
        out[i] = {0, normalizer.finite ? NONE_LEFT : NOT_FINITE, 0, 0};
        if (!normalizer.finite) return;
        float top = normalizer.top;
        if (has_edits(rule)) {
            edit(edited, raw, count, rule, rules, [](auto y) LAMBDA { return y; });
            x = edited, top = largest(edited, count);
        }
        if (top == -INF) return;
        Winner winner{first_at_least(x, top), 0};
        if (rule.temperature > 0) {
            winner =
                draw(x, count, winner.id, rule, weights, reinterpret_cast<char*>(weights + padded));
        } else if (draft) {
            const int after = winner.id + 1;
            winner.margin = top - max(largest(x, winner.id), largest(x + after, count - after));
        }
        out[i].token = winner.id;
        out[i].logprob = draft ? winner.margin : normalizer.logprob(raw[winner.id]);
    });
}
