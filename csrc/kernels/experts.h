// A mixture-of-experts layer: route, sort the rows by expert, and read each chosen expert once.
//
// The routing weight multiplies the activation, as in Megatron, so it is part of each chunk's sum
// before that is rounded to fixed point. The chunks of all a row's experts are then added exactly,
// and the result depends neither on their order nor on how ranks and threads divide them.

// A row's use of one expert.
struct Assignment {
    int32_t row;
    float weight;
};

// Assignments to one expert, in row order: as many as stay in cache while its weights stream past.
struct ExpertBlock {
    const ExpertBank* bank;
    const Assignment* assignments;
    const char* in;  // the step's rows, as the bank's `up` reads them
    char* hidden;    // a row for each assignment
    int32_t expert, count;
};

constexpr int EXPERT_BLOCK_ROWS = 32 * MR;

// One call's working memory.
struct ExpertsWork {
    Buffer logits, gate_logits, in[2];  // of the routed and the shared bank
    char* hidden[2];
    int32_t *ids, *ends;  // [rows, top_k]; where each expert's assignments end
    float* weights;       // [rows, top_k]
    Assignment* assignments[2];
    ExpertBlock* blocks;
    int block_count = 0, tallest = 0;

    ExpertsWork(Pool* pool, const Experts& layer, int rows) {
        lay_out(uintptr_t(pool_common(pool, lay_out(0, layer, rows))), layer, rows);
    }

    // A counting sort, which keeps each expert's rows in order.
    void sort(const Experts& layer, int rows) {
        const int count = layer.router.outputs, top_k = layer.top_k;
        __builtin_memset(ends, 0, 4 * (count + 1));
        for (int i = 0; i < rows * top_k; i++) ends[ids[i] + 1]++;
        for (int expert = 1; expert < count; expert++) ends[expert] += ends[expert - 1];
        for (int row = 0, i = 0; row < rows; row++)
            for (int k = 0; k < top_k; k++, i++) assignments[0][ends[ids[i]]++] = {row, weights[i]};
        for (int expert = 0, first = 0; expert < count; first = ends[expert++])
            add_blocks(layer.routed, 0, expert, first, ends[expert]);
        if (layer.shared.up) add_blocks(layer.shared, 1, 0, 0, rows);
    }

private:
    // Returns the end of the memory, so from a start of 0 it gives the size.
    uintptr_t lay_out(uintptr_t at, const Experts& layer, int64_t rows) {
        const auto take = [&](auto*& array, int64_t count) {
            array = static_cast<decltype(+array)>(reinterpret_cast<void*>(at));
            at += round_up(count * sizeof *array, 64);
        };
        const auto floats = [&](Buffer& buffer, int width) {
            const int32_t padded = round_up(width, PAD);
            buffer = {nullptr, 4 * padded, F32, width, padded};
            take(buffer.data, rows * buffer.stride);
        };
        const int count = layer.router.outputs;
        const int64_t uses[] = {rows * layer.top_k, rows};
        floats(logits, count), floats(gate_logits, 1);
        take(ids, uses[0]), take(weights, uses[0]), take(ends, count + 1);
        take(blocks, count + 1 + (uses[0] + uses[1]) / EXPERT_BLOCK_ROWS);
        for (int i = 0; i < 2; i++) {
            const ExpertBank& bank = i ? layer.shared : layer.routed;
            in[i] = bank.in;
            take(in[i].data, rows * bank.in.stride), take(assignments[i], uses[i]);
            take(hidden[i], uses[i] * bank.hidden.stride);
        }
        return at;
    }

    void add_blocks(const ExpertBank& bank, int which, int expert, int first, int end) {
        if (!bank.hidden.width) return;  // other ranks hold all its columns
        for (int left = ceil_div(end - first, EXPERT_BLOCK_ROWS); left; left--) {
            const int count = ceil_div(end - first, left);
            blocks[block_count++] = {&bank,          assignments[which] + first,
                                     in[which].data, hidden[which] + first * bank.hidden.stride,
                                     expert,         count};
            first += count, tallest = max(tallest, count);
        }
    }
};

// Chooses each row's experts, and writes the row in the forms that the experts read.
void route_rows(Pool* pool, const Op& op, ExpertsWork& work, int rows) {
    const Experts& layer = *op.experts;
    const auto project = [&](const Matrix& matrix, const float* bias, const Buffer& out) {
        Op product{};
        product.in = op.in, product.out = out, product.matrix = matrix, product.bias = bias;
        narrow_linear(pool, product, rows);
    };
    project(layer.router, layer.router_bias, work.logits);
    project(layer.shared_gate, nullptr, work.gate_logits);
    const int width = op.in.width, top_k = layer.top_k;
    const RowWriter routed(work.in[0], 0, width), shared(work.in[1], 0, width);
    const int scratch = max<int>(width, 4 * round_up(layer.router.outputs, PAD));
    for_rows(pool, 0, rows, scratch, [&](int row, float* x) {
        route(layer, row_of(work.logits, row), x, work.ids + row * top_k,
              work.weights + row * top_k);
        if (op.total.data)  // gets the chosen experts
            for (int i = 0; i < top_k; i++) row_of(op.total, row)[i] = work.ids[row * top_k + i];
        __builtin_memcpy(x, row_of(op.in, row), 4 * width), routed(row, x);
        if (!layer.shared.up) return;
        __builtin_memcpy(x, row_of(op.in, row), 4 * width), shared(row, x);
        const bool gated = layer.shared_gate.outputs;
        work.assignments[1][row] = {row,
                                    gated ? sigmoid(load(row_of(work.gate_logits, row)))[0] : 1};
    });
}

// The columns that are activated together: whole groups, if they are to be scaled.
INLINE int expert_strip(const ExpertBank& bank) {
    return bank.hidden.format == I8 ? max(NR, bank.hidden.group_size) : NR;
}

// The first matmul and the activation. A task takes some strips of one block, and idle threads take
// over other threads' tasks, which evens out any routing. Too few strips are cut into their panels.
template <class F> void experts_up(Pool* pool, const Op& op, const ExpertsWork& work) {
    constexpr int TASKS_A_THREAD = 32, FEWEST_UNEQUAL_TASKS = 8;
    const Experts& layer = *op.experts;
    if (!work.block_count) return;
    const int widest = max(expert_strip(layer.routed), expert_strip(layer.shared)),
              threads = pool_threads(pool);
    const auto strips_of = [](const ExpertBank& bank) -> int {
        return ceil_div(bank.hidden.width, expert_strip(bank));
    };
    const int most_strips = max(strips_of(layer.routed), strips_of(layer.shared)),
              pieces = min<int>(most_strips, ceil_div(TASKS_A_THREAD * threads, work.block_count)),
              jobs = work.block_count * pieces;
    const int strip_panels = expert_strip(layer.routed) / NR * (layer.routed.up->gated ? 2 : 1);
    const int64_t strip_bytes = strip_panels * Panels<F>(*layer.routed.up).bytes;
    // Blocks of one tile take equally long, since they wait for their weights.
    const int parts = pieces < most_strips ? 1
                      : work.tallest <= MR
                          ? even_parts(jobs, strip_panels, strip_bytes, threads)
                          : min<int>(most_parts(strip_panels, strip_bytes, threads),
                                     ceil_div(FEWEST_UNEQUAL_TASKS * threads, jobs));
    const int64_t gap = work.tallest * NR, floats = MR * widest + gap + 2 * widest / NR * gap,
                  in_bytes = work.tallest * max(layer.routed.in.stride, layer.shared.in.stride);
    const SplitJobs split(pool, jobs, parts, 4 * 2 * widest / NR * gap);
    parallel(pool, jobs * parts, 4 * floats + in_bytes, [&](int task, char* scratch) {
        const int job = task / parts, part = task % parts;
        const ExpertBlock& block = work.blocks[job / pieces];
        const ExpertBank& bank = *block.bank;
        const int strip = expert_strip(bank), outputs = bank.hidden.width, piece = job % pieces,
                  strips = strips_of(bank);
        const int begin = strips * piece / pieces * strip,
                  end = min(outputs, strips * (piece + 1) / pieces * strip);
        if (begin >= end) return;
        float *x = reinterpret_cast<float*>(scratch), *paused = x + MR * widest,
              *sums = parts > 1 ? split.sums<float>(job) : paused + gap;
        Op up = op;
        up.matrix = bank.up[block.expert], up.in = bank.in, up.out = bank.hidden;
        up.in.data = scratch + 4 * floats, up.out.data = block.hidden;
        up.out.gain = bank.down[block.expert].gain;
        const int halves = up.matrix.gated ? 2 : 1;
        up.bias = bank.up_bias ? bank.up_bias + block.expert * halves * outputs : nullptr;
        up.in.order = up.matrix.order;  // each expert has its own, so it quantizes its rows itself
        for (int i = 0; i < block.count; i++) {
            const int row = block.assignments[i].row;
            if (up.in.order) RowWriter(up.in, 0, up.in.width)(i, row_of(op.in, row));
            else __builtin_memcpy(row_of(up.in, i), block.in + row * up.in.stride, up.in.stride);
        }
        const Panels<F> panels(up.matrix);
        count_work(pool, ceil_div(end - begin, NR) * halves * panels.bytes / parts, block.count);
        for (int first = begin; first < end; first += strip) {
            const int columns = min(strip, end - first), count = ceil_div(columns, NR) * halves;
            const RowWriter write(up.out, first, columns);
            const auto activate = [&](int row, int rows) {
                for (int r = 0; r < rows; r++) {
                    float* y = x + r * strip;
                    epilogue(up, y, sums + (row + r) * NR, gap, first, columns,
                             outlier_of(up.in, row + r));
                    const float weight = block.assignments[row + r].weight;
                    for (int i = 0; i < columns; i += W) store(y + i, load(y + i) * weight);
                    if (!bank.squares) continue;
                    float* squares = bank.squares + block.expert * round_up(outputs, PAD) + first;
                    for (int i = 0; i < columns; i += W)
                        store(squares + i, fma(load(y + i), load(y + i), load(squares + i)));
                }
                write(row, x, rows, strip);
            };
            for (int panel = count * part / parts; panel < count * (part + 1) / parts; panel++) {
                const bool last = parts == 1 && panel + 1 == count;
                const auto soon = [&](int row, int rows) LAMBDA {
                    for (int r = 0; last && r < rows; r++) write.prepare(row + r);
                };
                const auto done = [&](int row, int rows) LAMBDA {
                    if (last) activate(row, rows);
                };
                multiply_panel<false>(up, panels, first / NR * halves + panel, 0, block.count,
                                      reinterpret_cast<char*>(sums + panel * gap),
                                      reinterpret_cast<char*>(paused), soon, done);
            }
            if (parts > 1 && split.end_part(job))  // such a job is one strip
                for (int row = 0; row < block.count; row += MR)
                    activate(row, min(MR, block.count - row));
        }
    });
}

// Adds an assignment's exact sums for a panel, and its weighted bias, to its row's totals.
INLINE void add_expert_sums(double* totals, const double* sums, const float* bias, int columns,
                            float weight) {
    UNROLL for (int i = 0; i < NR; i += W / 2)
        store(totals + i, load<vd>(totals + i) + load<vd>(sums + i));
    for (int i = 0; bias && i < columns; i += W) {
        const vf whole = nearest(first_lanes(load(bias + i), columns - i) * weight * EXACT_SCALE);
        store(totals + i, load<vd>(totals + i) + low_doubles(whole));
        store(totals + i + W / 2, load<vd>(totals + i + W / 2) + high_doubles(whole));
    }
}

// The part of a block that serves the step's rows [first, end).
INLINE ExpertBlock within_rows(ExpertBlock block, int first, int end) {
    for (; block.count && block.assignments->row < first; block.count--)
        block.assignments++, block.hidden += block.bank->hidden.stride;
    while (block.count && block.assignments[block.count - 1].row >= end) block.count--;
    return block;
}

// The second matmul. A job takes some panels of output columns through every block, so jobs are
// equal under any routing, and no two threads add to the same totals. Too few jobs are cut into
// parts that each take some of the blocks.
template <class F> void experts_down(Pool* pool, const Op& op, const ExpertsWork& work, int rows) {
    constexpr int64_t TOTALS_BYTES = 512 << 10;  // they stay in the second-level cache
    constexpr int FEWEST_ROWS = 64;
    const int width = op.in.width, panel_count = ceil_div(width, NR), threads = pool_threads(pool);
    // Many rows are divided too, if there are too few panels to go round.
    const int bands = max(1, min<int>(ceil_div(2 * threads, panel_count), rows / FEWEST_ROWS));
    const int64_t panel_totals = ceil_div(rows, bands) * NR,
                  fitting = max<int64_t>(1, TOTALS_BYTES / (8 * panel_totals));
    const int fewest_strips =
        min<int>(panel_count, round_up(ceil_div(panel_count, fitting), 2 * threads));
    const int strips = even_division(fewest_strips, threads > 2 ? panel_count : 0, [&](int count) {
        return busy_share(count * bands, threads) * panel_count /
               (count * ceil_div(panel_count, count));
    });
    const int64_t panel_bytes = Panels<F>(*op.experts->routed.down).bytes;
    const int jobs = strips * bands, parts = even_parts(jobs, max(work.block_count, 1),
                                                        work.block_count * panel_bytes, threads);
    const int64_t most_totals = ceil_div(panel_count, strips) * panel_totals;
    const size_t scratch_bytes = 8 * most_totals + (8 + 4) * work.tallest * NR;
    const SplitJobs split(pool, jobs, parts, 8 * most_totals * parts);
    parallel(pool, jobs * parts, scratch_bytes, [&](int task, char* scratch) {
        const int job = task / parts, part = task % parts, strip = job / bands, band = job % bands;
        const int begin = panel_count * strip / strips, end = panel_count * (strip + 1) / strips,
                  first_row = rows * band / bands, end_row = rows * (band + 1) / bands;
        double *totals = reinterpret_cast<double*>(scratch), *sums = totals + most_totals;
        if (parts > 1) totals = split.sums<double>(job) + part * most_totals;
        char* paused = reinterpret_cast<char*>(sums + work.tallest * NR);
        const auto totals_of = [&](int panel, int row) LAMBDA {
            return totals + (panel - begin) * panel_totals + (row - first_row) * NR;
        };
        __builtin_memset(totals, 0, 8 * (end - begin) * panel_totals);
        Op down{};
        for (int index = work.block_count * part / parts;
             index < work.block_count * (part + 1) / parts; index++) {
            const ExpertBlock block = within_rows(work.blocks[index], first_row, end_row),
                              &later = work.blocks[min(index + 1, work.block_count - 1)];
            if (!block.count) continue;
            const ExpertBank& bank = *block.bank;
            down.matrix = bank.down[block.expert];
            down.in = bank.hidden, down.in.data = block.hidden;
            const Panels<F> panels(down.matrix);
            count_work(pool, (end - begin) * panels.bytes, block.count);
            const Matrix& next = later.bank->down[later.expert];
            for (int panel = begin; panel < end; panel++) {
                const int first = panel * NR, columns = min(NR, width - first);
                const float* bias =
                    bank.down_bias ? bank.down_bias + block.expert * width + first : nullptr;
                const auto done = [&](int from, int count) LAMBDA {
                    for (int i = from; i < from + count; i++)
                        add_expert_sums(totals_of(panel, block.assignments[i].row), sums + i * NR,
                                        bias, columns, block.assignments[i].weight);
                };
                multiply_panel<true>(
                    down, panels, panel, 0, block.count, reinterpret_cast<char*>(sums), paused,
                    [](int, int) LAMBDA {}, done,
                    panel + 1 < end ? nullptr : next.data + begin * Panels<F>(next).bytes);
            }
        }
        if (parts > 1) {
            if (!split.end_part(job)) return;
            totals = split.sums<double>(job);
            add_exact_parts(totals, (end - begin) * panel_totals, parts, most_totals);
        }
        for (int panel = begin; panel < end; panel++)
            for (int row = first_row; row < end_row; row++)
                write_exact(op.out, row, panel * NR, min(NR, width - panel * NR),
                            reinterpret_cast<float*>(totals_of(panel, row)));
    });
}

// op.in holds fp32 rows, and op.out gets this rank's exact partial sums.
void experts(Pool* pool, const Op& op, int rows) {
    if (!rows) return;
    const Experts& layer = *op.experts;
    ExpertsWork work(pool, layer, rows);
    route_rows(pool, op, work, rows);
    work.sort(layer, rows);
    // COMPRESSED and I8 matrices may be mixed; no other formats are.
    int format = layer.routed.up->format;
    const ExpertBank* banks[] = {&layer.routed, &layer.shared};
    for (const ExpertBank* bank : banks)
        if (bank->up && max(bank->up->format, bank->down->format) == COMPRESSED)
            format = COMPRESSED;
    with_matmul_format(format, [&](auto f) {
        if constexpr (!__is_same(decltype(f), Int4)) {  // experts have no draft
            experts_up<decltype(f)>(pool, op, work);
            experts_down<decltype(f)>(pool, op, work, rows);
        }
    });
}
