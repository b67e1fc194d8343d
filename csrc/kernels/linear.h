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
            UNROLL for (int line = 64; line < 4 * NR; line += 64) __builtin_prefetch(at + line, 0, 2);
        at += pace;
    }
};

template <class F> struct Product {
    static constexpr int STEP_BYTES = Panels<F>::STEP_BYTES;
    const Buffer& in;
    const Matrix& matrix;
    const Panels<F> panels;

    // Continues ROWS rows of `totals` ([rows, NR] fp32) over runs [first, end); `fresh` starts them.
    template <int ROWS>
    INLINE void chain(vf (&totals)[ROWS][NV], const char* rows, const char* panel, int first, int end,
                      Lookahead& ahead) const {
        const int64_t stride = in.stride, run_steps = panels.runs.padded / F::INPUTS;
        const char* weights = panel + first * panels.run_bytes;
        const char* inputs = rows + first * run_steps * 4 * F::PARTS;
        const auto locate = [&](int step, int v) LAMBDA { return weights + step * int64_t(STEP_BYTES) + v * 4 * W; };
        const auto prefetch = [&](int) LAMBDA { ahead.advance(); };
        const int last_steps = panels.steps(end - 1);
        if constexpr (!F::QUANTIZED) {
            multiply_add<F>(totals, inputs, stride, (end - 1 - first) * run_steps + last_steps, locate, prefetch);
        } else {
            const char* infos = rows + panels.runs.padded_width() + first * sizeof(RunInfo);
            const auto info = [&](int r) LAMBDA -> const RunInfo& {
                return *reinterpret_cast<const RunInfo*>(infos + r * stride);
            };
            for (int run = first; run < end; run++) {
                const int steps = run + 1 < end ? run_steps : last_steps;
                vi sums[ROWS][NV];
                UNROLL for (int r = 0; r < ROWS; r++)
                    UNROLL for (int v = 0; v < NV; v++) sums[r][v] = F::start(info(r));
                multiply_add<F>(sums, inputs, stride, steps, locate, prefetch);
                ahead.advance();
                UNROLL for (int r = 0; r < ROWS; r++)
                    UNROLL for (int v = 0; v < NV; v++)
                        totals[r][v] = F::finish(totals[r][v], sums[r][v], load(locate(steps, v)), info(r));
                weights += panels.run_bytes, inputs += panels.runs.padded, infos += sizeof(RunInfo);
            }
        }
    }

    // Adds runs [first, end) to `out`, whose rows are `out_stride` bytes apart and hold fp64 if
    // the matrix has chunks. Run 0 starts the sums.
    template <int ROWS>
    __attribute__((noinline)) void tile(char* out, int64_t out_stride, const char* rows, const char* panel,
                                        int first, int end, Lookahead& lookahead) const {
        Lookahead ahead = lookahead;
        const bool exact = matrix.chunk;
        const int chunk_runs = exact ? matrix.chunk / matrix.run : end - first;
        for (int run = first; run < end; run += chunk_runs) {
            vf totals[ROWS][NV];
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < NV; v++)
                    totals[r][v] = exact || !run ? vf{} : load(out + r * out_stride + v * 4 * W);
            chain<ROWS>(totals, rows, panel, run, min(end, run + chunk_runs), ahead);
            if (exact) {
                UNROLL for (int r = 0; r < ROWS; r++)
                    UNROLL for (int v = 0; v < NV; v++) {
                        char* at = out + r * out_stride + v * 8 * W;
                        const vf whole = nearest(totals[r][v] * EXACT_SCALE);
                        store(at, load<vd>(at) + low_doubles(whole));
                        store(at + 4 * W, load<vd>(at + 4 * W) + high_doubles(whole));
                    }
            } else {
                UNROLL for (int r = 0; r < ROWS; r++)
                    UNROLL for (int v = 0; v < NV; v++) store(out + r * out_stride + v * 4 * W, totals[r][v]);
            }
        }
        lookahead = ahead;
    }

    // `count` rows times one panel. Each span of weights is used by every tile of rows while the
    // next span is fetched.
    void panel(char* out, int64_t out_stride, int first_row, int count, int64_t index) const {
        constexpr int64_t SPAN_BYTES = 48 << 10, STREAM_LEAD = 4 << 10;
        const char* weights = matrix.data + index * panels.bytes;
        const int tiles = ceil_div(count, F::ROWS), runs = panels.runs.count;
        const int unit = matrix.chunk ? matrix.chunk / matrix.run : 1;
        const int span = tiles == 1 ? runs : round_up(ceil_div(runs, max<int64_t>(1, ceil_div(panels.bytes, SPAN_BYTES))), unit);
        const int64_t lead = tiles == 1 ? STREAM_LEAD : span * panels.run_bytes;
        if (matrix.chunk || !runs)
            for (int r = 0; r < count; r++) __builtin_memset(out + r * out_stride, 0, NR * (matrix.chunk ? 8 : 4));
        for (int first = 0; first < runs; first += span) {
            Lookahead ahead{weights + first * panels.run_bytes + lead, ceil_div(STEP_BYTES, tiles)};
            for (int t = 0, row = 0; t < tiles; t++) {
                const int height = count / tiles + (t < count % tiles);
                with_count<F::ROWS>(height, [&](auto rows) LAMBDA {
                    tile<rows.value>(out + row * out_stride, out_stride, row_of<char>(in, first_row + row),
                                     weights, first, min(runs, first + span), ahead);
                });
                row += height;
            }
        }
    }
};

INLINE void store_exact_sum(float* to, vd sum) {
    store(to, __builtin_convertvector(sum * (1.0 / EXACT_SCALE), vf_half));
}

// Bias and activation on x[0, count), in place. SwiGLU's second factor is `up`.
INLINE void epilogue(const Op& op, float* x, const float* up, int first, int count) {
    const float* bias = op.bias ? op.bias + first : nullptr;
    const auto apply = [&](auto activate) LAMBDA {
        for (int i = 0; i < count; i += W)
            store(x + i, activate(bias ? load(x + i) + load(bias + i) : load(x + i), i));
    };
    switch (op.activation) {
        case GELU_TANH: return apply([](vf y, int) LAMBDA { return gelu_tanh(y); });
        case GELU_ERF: return apply([](vf y, int) LAMBDA { return gelu_erf(y); });
        case SQUARED_RELU: return apply([](vf y, int) LAMBDA { return y < 0.f ? vf{} : y * y; });
        case SWIGLU:
            return apply([&](vf gate, int i) LAMBDA {
                const vf factor = bias ? load(up + i) + load(bias + op.matrix.outputs + i) : load(up + i);
                return times_sigmoid(gate, gate) * factor;
            });
        default:
            if (bias) apply([](vf y, int) LAMBDA { return y; });
    }
}

template <class F> void linear_in(Pool* pool, const Op& op, int rows) {
    // A block of rows stays in a core's second-level cache while the weights stream past it.
    constexpr int64_t BLOCK_BYTES = 400 << 10, FEWEST_ROWS = 66, MOST_ROWS = 258;
    const Matrix& matrix = op.matrix;
    const Product<F> product{op.in, matrix, Panels<F>(matrix)};
    const int64_t fitting = min(MOST_ROWS, max(FEWEST_ROWS, BLOCK_BYTES / op.in.stride));
    const int block = round_up(ceil_div(rows, ceil_div(rows, fitting)), F::ROWS);
    // A task makes a strip of columns: whole runs, if they are to be quantized.
    const int strip = op.out.format == I8 ? max(NR, op.out.run) : NR, halves = matrix.gated ? 2 : 1;
    const int64_t strips = ceil_div(matrix.outputs, strip);
    const int64_t stride = strip * halves * (matrix.chunk ? 8 : 4);
    parallel(pool, strips * ceil_div(rows, block), block * stride, true, [&](int64_t task, char* sums) {
        const int first_row = task / strips * block, count = min(block, rows - first_row);
        const int first = task % strips * strip, columns = min(strip, matrix.outputs - first);
        for (int column = 0; column < columns; column += NR)
            for (int half = 0; half < halves; half++)
                product.panel(sums + (half * strip + column) * 4, stride, first_row, count,
                              (first + column) / NR * halves + half);
        for (int r = 0; r < count; r++) {
            float* x = reinterpret_cast<float*>(sums + r * stride);
            if (op.out.format == F64) {
                for (int i = 0; i < round_up(columns, PAD); i += W / 2)
                    store(row_of<double>(op.out, first_row + r) + first + i, load<vd>(x + 2 * i));
                continue;
            }
            if (matrix.chunk)
                for (int i = 0; i < NR; i += W / 2) store_exact_sum(x + i, load<vd>(x + 2 * i));
            epilogue(op, x, x + strip, first, columns);
            write_row(op.out, first_row + r, first, x, columns);
        }
    });
}

void linear(Pool* pool, const Op& op, int rows) {
    if (rows) with_format(op.matrix.format, [&](auto f) { linear_in<decltype(f)>(pool, op, rows); });
}
