// Products of a few or many rows with packed weights.
//
// Summation order: without chunks an output is one chain over all inputs (quantized: one integer
// sum a run, added in run order). With chunks, each chunk's chain starts from zero, is scaled by
// 2^28 and rounded to an integer, and these are added in fp64, which is exact in any order.

constexpr float EXACT_SCALE = 0x1p28f;

// Walks ahead of the weights in use, so that they arrive from memory at an even pace.
struct Lookahead {
    const char* at;
    int64_t pace;  // bytes a step

    INLINE void advance() {
        __builtin_prefetch(at, 0, 2);
        if (NR > 16 && pace > 64)
            UNROLL for (int line = 64; line < 4 * NR; line += 64)
                __builtin_prefetch(at + line, 0, 2);
        at += pace;
    }
};

// Some runs of one panel: as many weights as stay in cache while tile after tile of rows uses them.
struct Span {
    const char* weights;
    int64_t row_stride, first_input, first_info;  // bytes within a row of activations
    int runs, run_steps, last_steps, chunk_runs;
    bool fresh;  // it starts the sums
};

alignas(64) constexpr char ZEROS[MR * NR * 8] = {};

// Adds a span's products to `out`: [ROWS, NR] of fp64 if EXACT, else of fp32.
template <class F, int ROWS, bool EXACT>
__attribute__((noinline)) void multiply_tile(const Span& span, const char* rows, char* out,
                                             Lookahead& lookahead) {
    Lookahead ahead = lookahead;
    const int64_t stride = span.row_stride;
    const char *weights = span.weights, *inputs = rows + span.first_input,
               *infos = rows + span.first_info;
    const char* so_far = span.fresh ? ZEROS : out;
    const auto info = [&](int r) LAMBDA -> const RunInfo& {
        return *reinterpret_cast<const RunInfo*>(infos + r * stride);
    };
    const auto each = [](auto body) LAMBDA {
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < NV; v++)
            body(r, v, (r * NV + v) * 4 * W);
    };
    const auto add_exactly = [&](int at, vf chunk) LAMBDA {
        const vf whole = nearest(chunk * EXACT_SCALE);
        store(out + 2 * at, load<vd>(so_far + 2 * at) + low_doubles(whole));
        store(out + 2 * at + 4 * W, load<vd>(so_far + 2 * at + 4 * W) + high_doubles(whole));
    };
    alignas(64) char chunk[ROWS * NR * 4];  // the quantized runs of a chunk so far
    for (int left = span.runs, in_chunk = 0; left--;) {
        const int steps = left ? span.run_steps : span.last_steps;
        typename F::Sum sums[ROWS][NV];
        hide(so_far);
        each([&](int r, int v, int at) LAMBDA {
            if constexpr (F::QUANTIZED) sums[r][v] = F::start(info(r));
            else sums[r][v] = EXACT ? vf{} : load(so_far + at);
        });
        multiply_add<F>(
            sums, inputs, stride, steps,
            [&](int64_t step, int v) LAMBDA { return weights + (step * NV + v) * 4 * W; },
            [&](int) LAMBDA { ahead.advance(); });
        weights += steps * 4 * NR, inputs += steps * 4 * F::PARTS;
        hide(out), hide(so_far);
        if constexpr (F::QUANTIZED) {
            const char* before = !EXACT ? so_far : in_chunk ? chunk : ZEROS;
            vf scales[NV];
            UNROLL for (int v = 0; v < NV; v++) scales[v] = load(weights + v * 4 * W);
            const auto total = [&](int r, int v, int at) LAMBDA {
                return F::finish(load(before + at), sums[r][v], scales[v], info(r));
            };
            if (EXACT && (++in_chunk == span.chunk_runs || !left)) {
                each([&](int r, int v, int at) LAMBDA { add_exactly(at, total(r, v, at)); });
                in_chunk = 0, so_far = out;
            } else {
                char* to = EXACT ? chunk : out;
                each([&](int r, int v, int at) LAMBDA { store(to + at, total(r, v, at)); });
                if (!EXACT) so_far = out;
            }
            ahead.advance();
            weights += 4 * NR, infos += sizeof(RunInfo);
        } else {
            each([&](int r, int v, int at)
                     LAMBDA { EXACT ? add_exactly(at, sums[r][v]) : store(out + at, sums[r][v]); });
            so_far = out;
        }
    }
    lookahead = ahead;
}

// A block of rows times one panel. Each tile's last span comes between `soon(first, count)` and
// `done(first, count)`.
template <class F, bool EXACT, class Soon, class Done>
INLINE void multiply_panel(const Op& op, const Panels<F>& panels, int64_t index, int first_row,
                           int rows, char* out, Soon soon, Done done) {
    constexpr int64_t STREAM_LEAD = 4 << 10;
    constexpr int OUT_STRIDE = NR * (EXACT ? 8 : 4);
    const int runs = panels.runs.count, run_steps = panels.runs.padded / F::INPUTS;
    if (!runs) return __builtin_memset(out, 0, rows * OUT_STRIDE), done(0, rows);
    const int tiles = ceil_div(rows, F::ROWS), height = rows / tiles, taller = rows % tiles;
    const int chunk_runs = EXACT ? op.matrix.chunk / op.matrix.run : 1;
    const int span_bytes = min(8 * tiles, 64)
                           << 10;  // short spans keep memory busy, long ones the multipliers
    const int span_runs =
        tiles == 1 ? runs
                   : round_up(ceil_div(runs, ceil_div(panels.bytes, span_bytes)), chunk_runs);
    for (int first = 0; first < runs; first += span_runs) {
        const int count = min(span_runs, runs - first);
        Span span{op.matrix.data + index * panels.bytes + first * panels.run_bytes,
                  op.in.stride,
                  first * run_steps * 4 * F::PARTS,
                  panels.runs.padded_width() + first * int64_t(sizeof(RunInfo)),
                  count,
                  run_steps,
                  panels.steps(first + count - 1),
                  chunk_runs,
                  first == 0};
        if (!F::QUANTIZED && !EXACT) span.last_steps += (count - 1) * run_steps, span.runs = 1;
        // Several tiles share the fetching of the next span; a single one reads just ahead.
        Lookahead ahead{span.weights + (tiles == 1 ? STREAM_LEAD : count * panels.run_bytes),
                        ceil_div(4 * NR, tiles)};
        for (int tile = 0, row = 0; tile < tiles; tile++) {
            const int tile_rows = height + (tile < taller);
            if (first + count == runs) soon(row, tile_rows);
            with_count<F::ROWS>(tile_rows, [&](auto n) LAMBDA {
                multiply_tile<F, n.value, EXACT>(span, row_of<char>(op.in, first_row + row),
                                                 out + row * OUT_STRIDE, ahead);
            });
            if (first + count == runs) done(row, tile_rows);
            row += tile_rows;
        }
    }
}

INLINE void store_exact_sum(float* to, vd sum) {
    store(to, __builtin_convertvector(sum * (1.0 / EXACT_SCALE), vf_half));
}

// Bias and activation of one row of a strip, whose panels' sums are `gap` floats apart. SwiGLU's
// gate and up panels alternate.
INLINE void epilogue(const Op& op, float* x, const float* sums, int64_t gap, int first, int count) {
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
        default: return apply(1, [](auto y) LAMBDA { return y(0); });
    }
}

template <class F, bool EXACT> void linear_in(Pool* pool, const Op& op, int rows) {
    // A block of rows stays in a core's second-level cache while the weights stream past it.
    constexpr int64_t BLOCK_BYTES = 400 << 10, FEWEST_ROWS = 66, MOST_ROWS = 258;
    const Matrix& matrix = op.matrix;
    const Panels<F> panels(matrix);
    // A task makes a strip of columns: whole runs, if they are to be quantized.
    const int strip = op.out.format == I8 ? max(NR, op.out.run) : NR, halves = matrix.gated ? 2 : 1;
    const int strips = ceil_div(matrix.outputs, strip), threads = pool_threads(pool);
    const int64_t fitting = min(MOST_ROWS, max(FEWEST_ROWS, BLOCK_BYTES / op.in.stride));
    const int blocks =
        max(ceil_div(rows, fitting), min<int64_t>(ceil_div(2 * threads, strips), rows / (4 * MR)));
    const int block = round_up(ceil_div(rows, blocks), F::ROWS),
              tasks = strips * ceil_div(rows, block);
    // Tasks that would leave some threads idle at the end are cut into a piece for each thread.
    const int cut = min(block, rows) >= 2 * MR * threads ? tasks % threads : 0,
              whole = tasks / threads;
    const int64_t gap = block * NR * (EXACT ? 2 : 1);
    const size_t scratch_bytes = 4 * (strip + strip / NR * halves * gap);
    parallel(pool, tasks + cut * (threads - 1), scratch_bytes, [&](int index, char* scratch) {
        const int thread = cut ? index / (whole + cut) : 0,
                  turn = cut ? index % (whole + cut) : index;
        const bool piece = cut && turn >= whole;
        const int task = piece ? threads * whole + turn - whole : thread * whole + turn;
        int first_row = task / strips * block, count = min(block, rows - first_row);
        if (piece) {
            const int before = count * thread / threads;
            first_row += before, count = count * (thread + 1) / threads - before;
            if (!count) return;
        }
        const int first = task % strips * strip, columns = min(strip, matrix.outputs - first);
        const int panel_count = ceil_div(columns, NR) * halves;
        float *x = reinterpret_cast<float*>(scratch), *sums = x + strip;
        const RowWriter write(op.out, first, columns);
        const auto finish_row = [&](int row) LAMBDA {
            if constexpr (EXACT) {
                const float* exact = sums + 2 * row * NR;
                if (op.out.format == F64) {
                    double* to = row_of<double>(op.out, first_row + row) + first;
                    for (int i = 0; i < round_up(columns, PAD); i += W / 2)
                        store(to + i, load<vd>(exact + 2 * i));
                } else {
                    float* to = row_of(op.out, first_row + row) + first;
                    for (int i = 0; i < round_up(columns, PAD); i += W / 2)
                        store_exact_sum(to + i, load<vd>(exact + 2 * i));
                }
            } else {
                epilogue(op, x, sums + row * NR, gap, first, columns);
                write(first_row + row, x);
            }
        };
        for (int panel = 0; panel < panel_count; panel++) {
            const auto if_last = [&](auto act) LAMBDA {
                return [=](int row, int tile_rows) LAMBDA {
                    for (int r = row; r < row + tile_rows && panel + 1 == panel_count; r++) act(r);
                };
            };
            multiply_panel<F, EXACT>(
                op, panels, first / NR * halves + panel, first_row, count,
                reinterpret_cast<char*>(sums + panel * gap),
                if_last([&](int row) LAMBDA { write.prepare(first_row + row); }),
                if_last(finish_row));
        }
    });
}

void linear(Pool* pool, const Op& op, int rows) {
    if (!rows || !op.matrix.outputs) return;
    with_format(op.matrix.format, [&](auto f) {
        using F = decltype(f);
        op.matrix.chunk ? linear_in<F, true>(pool, op, rows) : linear_in<F, false>(pool, op, rows);
    });
}
