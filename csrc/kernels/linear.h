// Matmuls of a few or many rows with packed weights.
//
// Summation order: each group of inputs is one chain. The groups' sums are added in order, or, if
// the matrix is exact, are scaled by 2^28, rounded to integers and added in fp64, which is exact in
// any order.

constexpr float EXACT_SCALE = 0x1p28f;

// Some groups of one panel, or a part of one group: as many weights as stay in cache while tile
// after tile of rows uses them.
struct Span {
    const char* weights;
    int64_t row_stride, first_input, first_info;  // bytes within a row of activations
    int groups, group_steps, last_steps;
    bool first;            // no group has been added to the totals yet
    bool resumes, pauses;  // it starts or ends inside a group
};

alignas(64) constexpr char ZEROS[MR * NR * 8] = {};

// Adds W fixed-point terms to the fp64 sums at `total`.
INLINE void add_exact(char* to, const char* total, vf whole) {
    store(to, load<vd>(total) + low_doubles(whole));
    store(to + 4 * W, load<vd>(total + 4 * W) + high_doubles(whole));
}

// out = so_far + a group's sums, scaled by the columns' `trailers` and by each row's `info(r)`.
template <class F, bool EXACT, int ROWS, class Info>
INLINE void add_group(char* out, const char* so_far, typename F::Sum (&sums)[ROWS][NV],
                      const vf (&trailers)[NV], Info info) {
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < NV; v++) {
        const int at = (r * NV + v) * 4 * W;
        const vf sum = F::finish(sums[r][v], trailers[v], info(r), EXACT ? EXACT_SCALE : 1);
        if constexpr (EXACT) add_exact(out + 2 * at, so_far + 2 * at, nearest(sum));
        else if constexpr (F::TRAILER) store(out + at, load(so_far + at) + sum);
        else store(out + at, sum);  // there is one group
    }
}

// Adds a span's products to `out`: [ROWS, NR] of fp64 if EXACT, else of fp32. The sums of an
// unfinished group wait in `paused`.
template <class F, int ROWS, bool EXACT>
__attribute__((noinline)) void multiply_tile(const Span& span, const char* rows, char* out,
                                             char* paused, Lookahead& lookahead) {
    Lookahead ahead = lookahead;
    const int64_t stride = span.row_stride;
    const char *weights = span.weights, *inputs = rows + span.first_input,
               *infos = rows + span.first_info;
    const char* so_far = span.first ? ZEROS : out;
    const auto info = [&](int r) LAMBDA -> const GroupInfo& {
        return *reinterpret_cast<const GroupInfo*>(infos + r * stride);
    };
    for (int left = span.groups; left--; so_far = out) {
        typename F::Sum sums[ROWS][NV];
        const auto each = [&](auto body) LAMBDA {
            UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < NV; v++)
                body(sums[r][v], r, v, (r * NV + v) * 4 * W);
        };
        hide(paused);
        if (span.resumes)
            each([&](auto& sum, int, int, int at)
                     LAMBDA { sum = load<typename F::Sum>(paused + at); });
        else each([&](auto& sum, int r, int, int) LAMBDA { sum = F::start(info(r)); });
        constexpr int STEPS = TURN_STEPS<F>;
        const char* end = weights + (left ? span.group_steps : span.last_steps) * 4 * NR;
        do {
            ahead.advance();
            multiply_add<F>(sums, inputs, stride, Constant<STEPS>{},
                            [&](int64_t step, int v)
                                LAMBDA { return weights + (step * NV + v) * 4 * W; });
            weights += STEPS * 4 * NR, inputs += STEPS * 4 * F::PARTS;
        } while (weights < end);
        hide(out), hide(so_far), hide(paused);
        if (span.pauses) {
            each([&](auto sum, int, int, int at) LAMBDA { store(paused + at, sum); });
            break;
        }
        vf trailers[NV];
        UNROLL for (int v = 0; v < NV; v++) trailers[v] =
            F::TRAILER ? load(weights + v * 4 * W) : vf{};
        add_group<F, EXACT>(out, so_far, sums, trailers, info);
        weights += F::TRAILER * 4 * NR, infos += sizeof(GroupInfo);
    }
    lookahead = ahead;
}

// Groups [first, end) of a panel. Only an exact matrix's sums may be taken in several ranges.
struct GroupRange {
    int first = 0, end = __INT_MAX__;
};

// A block of rows times one panel. Each tile's last span comes between `soon(first, count)` and
// `done(first, count)`. `next` is the panel to prefetch, if not the one that follows in memory.
template <bool EXACT, class F, class Soon, class Done>
INLINE void multiply_panel(const Op& op, const Panels<F>& panels, int64_t index, int first_row,
                           int rows, char* out, char* paused, Soon soon, Done done,
                           const char* next = nullptr, GroupRange range = {},
                           Fetcher* extra = nullptr) {
    constexpr int OUT_STRIDE = NR * (EXACT ? 8 : 4), STEPS = TURN_STEPS<F>;
    const int groups = min(range.end, panels.groups.count),
              group_steps = panels.groups.padded / F::INPUTS;
    if (!groups) return __builtin_memset(out, 0, rows * OUT_STRIDE), done(0, rows);
    const int64_t skipped = range.first * panels.group_bytes,
                  bytes = min(panels.bytes, groups * panels.group_bytes) - skipped;
    const int tiles = ceil_div(rows, F::ROWS), height = rows / tiles, taller = rows % tiles;
    const bool streams = tiles == 1 && !next;
    // Short spans keep memory busy, and long ones the multipliers.
    const int64_t span_bytes =
        streams ? bytes : (tiles <= 8 ? min(max(rows * 4 / 3, 13), 32) : 128) << 10;
    const int span_groups = ceil_div(groups - range.first, ceil_div(bytes, span_bytes)),
              span_steps = round_up(
                  ceil_div(group_steps, ceil_div(group_steps * 4 * NR, span_bytes)), STEPS);
    // Whatever is worked out between two spans holds up the next one's loads.
    const int last_steps = panels.steps(groups - 1),
              all_steps = (groups - range.first - 1) * group_steps + last_steps;
    const int64_t pace = ceil_div(bytes * STEPS, all_steps * tiles), stride = op.in.stride,
                  infos = panels.groups.padded_width() * element_bytes(F::READS);
    const char* weights = op.matrix.data + index * panels.bytes + skipped;
    const char* const inputs = row_of<char>(op.in, first_row);
    for (int group = range.first, step = 0; group < groups;) {
        const int count = min(span_groups, groups - group),
                  left = (group + count == groups ? last_steps : group_steps) - step;
        const Span span{weights,
                        stride,
                        (group * group_steps + step) * 4 * F::PARTS,
                        infos + group * int64_t(sizeof(GroupInfo)),
                        count,
                        group_steps,
                        min(left, span_steps),
                        group == range.first,
                        step > 0,
                        left > span_steps};
        const int steps = (count - 1) * group_steps + span.last_steps;
        weights += (steps + (span.pauses ? 0 : count * F::TRAILER)) * 4 * NR;
        if (span.pauses) step += span_steps;
        else group += count, step = 0;
        // Several tiles share the fetching of the next span; a single one reads just ahead.
        const char* following = next && group == groups ? next : weights;
        Lookahead ahead{
            uintptr_t(streams ? span.weights + stream_lead(rows, 32 / F::INPUTS) : following),
            pace, extra};
        for (int tile = 0, row = 0; tile < tiles; tile++) {
            const int tile_rows = height + (tile < taller);
            if (group == groups) soon(row, tile_rows);
            with_count<F::ROWS>(tile_rows, [&](auto n) LAMBDA {
                multiply_tile<F, n.value, EXACT>(span, inputs + row * stride,
                                                 out + row * OUT_STRIDE, paused + row * 4 * NR,
                                                 ahead);
            });
            if (group == groups) done(row, tile_rows);
            row += tile_rows;
        }
    }
}

INLINE void store_exact_sum(float* to, vd sum) {
    store(to, __builtin_convertvector(sum * (1.0 / EXACT_SCALE), vf_half));
}

// Exact sums stay fp64 if other ranks' are still to be added.
INLINE void write_exact(const Buffer& out, int row, int first, int count, const float* sums) {
    char* to = row_of<char>(out, row) + first * element_bytes(out.format);
    const bool wide = out.format == F64;
    for (int i = 0; i < round_up(count, PAD); i += W / 2)
        if (wide) store(to + 8 * i, load<vd>(sums + 2 * i));
        else store_exact_sum(reinterpret_cast<float*>(to) + i, load<vd>(sums + 2 * i));
}

// Outlier, bias and activation of one row of a strip, whose panels' sums are `gap` floats apart.
// A gated matrix's gate and up panels alternate. `outlier` is the row's, or null.
INLINE void epilogue(const Op& op, float* x, float* sums, int64_t gap, int first, int count,
                     const Outlier* outlier) {
    if (outlier && outlier->value) {
        const int halves = op.matrix.gated ? 2 : 1;
        add_outlier(op.matrix, *outlier, first / NR * halves, ceil_div(count, NR) * halves, sums,
                    gap);
    }
    const float* bias = op.bias ? op.bias + first : nullptr;
    const int outputs = op.matrix.outputs;
    const auto apply = [&](int panels_each, auto activate) LAMBDA {
        for (int column = 0; column < count; column += NR, sums += panels_each * gap)
            UNROLL for (int i = 0; i < NR; i += W) {
                const auto factor = [&](int which) LAMBDA {
                    const vf sum = load(sums + which * gap + i);
                    return bias ? sum + load(bias + which * outputs + column + i) : sum;
                };
                store(x + column + i, activate(factor));
            }
    };
    switch (op.activation) {
        case GELU_TANH: return apply(1, [](auto y) LAMBDA { return gelu_tanh(y(0)); });
        case GELU_ERF: return apply(1, [](auto y) LAMBDA { return gelu_erf(y(0)); });
        case SQUARED_RELU:
            return apply(1, [](auto y) LAMBDA { return y(0) < 0.f ? vf{} : y(0) * y(0); });
        case SWIGLU: return apply(2, [](auto y) LAMBDA { return silu(y(0)) * y(1); });
        case RELU: return apply(1, [](auto y) LAMBDA { return y(0) < 0.f ? vf{} : y(0); });
        case GEGLU_TANH: return apply(2, [](auto y) LAMBDA { return gelu_tanh(y(0)) * y(1); });
        case GEGLU_ERF: return apply(2, [](auto y) LAMBDA { return gelu_erf(y(0)) * y(1); });
        case CLAMPED_SWIGLU:
            return apply(2, [](auto y) LAMBDA { return clamped_swiglu(y(0), y(1)); });
        default: return apply(1, [](auto y) LAMBDA { return y(0); });
    }
}
