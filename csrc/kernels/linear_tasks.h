// A matmul as tasks for the thread pool.
//
// A job is a block of rows times a strip of columns. Many rows give enough jobs. With few rows a
// job is cut into parts: along the inputs if the matrix is exact, and otherwise into its panels.

template <class F, bool EXACT>
void linear_in(Pool* pool, const Op& op, int rows, const LoraRows* lora) {
    // A block of rows stays in a core's second-level cache while the weights stream past it.
    constexpr int64_t BLOCK_BYTES = 400 << 10, FEWEST_ROWS = 66, MOST_ROWS = 258;
    const Matrix& matrix = op.matrix;
    const Panels<F> panels(matrix);
    // A strip has whole groups of columns, if they are to be scaled.
    const int strip = op.out.format == I8 ? max(NR, op.out.group_size) : NR,
              halves = matrix.gated ? 2 : 1, strip_panels = strip / NR * halves;
    const int strips = ceil_div(matrix.outputs, strip), threads = pool_threads(pool);
    const int64_t fitting = min(MOST_ROWS, max(FEWEST_ROWS, BLOCK_BYTES / op.in.stride));
    const int most_blocks = rows / (4 * MR),
              fewest_blocks = max(ceil_div(rows, fitting),
                                  min<int64_t>(ceil_div(2 * threads, strips), most_blocks));
    const auto block_of = [&](int blocks) { return round_up(ceil_div(rows, blocks), F::ROWS); };
    const int block =
        block_of(even_division(fewest_blocks, threads > 2 ? most_blocks : 0, [&](int blocks) {
            const int64_t height = block_of(blocks), count = ceil_div(rows, height);
            return busy_share(strips * count, threads) * rows / (count * height);
        }));
    const int jobs = strips * ceil_div(rows, block);
    // Jobs that would leave some threads idle at the end are cut into some rows for each thread.
    const int cut = min(block, rows) >= 2 * MR * threads ? jobs % threads : 0,
              whole = jobs / threads;
    const int chunks = EXACT ? ceil_div(panels.groups.count, matrix.exact) : 1,
              parts = cut ? 1
                          : even_parts(jobs, EXACT ? chunks : strip_panels,
                                       strip_panels * panels.bytes, threads);
    const int64_t gap = block * NR * (EXACT ? 2 : 1);  // floats between two panels' or parts' sums
    const SplitJobs split(pool, jobs, parts, 4 * gap * (EXACT ? parts : strip_panels));
    const size_t float_bytes = 4 * (MR * strip + block * NR + strip_panels * gap),
                 scratch_bytes = float_bytes + block * sizeof(Range);
    const int64_t panel_turns = panels.groups.padded_width() / (TURN_STEPS<F> * F::INPUTS);
    const int tasks = jobs * parts + cut * (threads - 1);
    parallel(pool, tasks, scratch_bytes, [&](int index, char* scratch) {
        const int thread = cut ? index / (whole + cut) : 0, part = index % parts,
                  turn = cut ? index % (whole + cut) : index / parts;
        const bool piece = cut && turn >= whole;
        const int job = piece ? threads * whole + turn - whole : thread * whole + turn;
        int first_row = job / strips * block, count = min(block, rows - first_row);
        if (piece) {
            const int before = count * thread / threads;
            first_row += before, count = count * (thread + 1) / threads - before;
            if (!count) return;
        }
        const int first = job % strips * strip, columns = min(strip, matrix.outputs - first);
        const int first_panel = first / NR * halves, panel_count = ceil_div(columns, NR) * halves;
        float *x = reinterpret_cast<float*>(scratch), *paused = x + MR * strip,
              *sums = parts > 1 ? split.sums<float>(job) : paused + block * NR;
        const RowWriter write(op.out, first, columns);
        // Whole strips of plain floats need no second pass.
        const bool direct = op.out.format == F32 && write.gapless() && columns == strip;
        const auto soon = [&](int first, int count) LAMBDA {
            for (int row = first; row < first + count; row++) write.prepare(first_row + row);
        };
        const auto done = [&](int row, int count) {
            for (int r = 0; r < count; r++)
                if constexpr (EXACT)
                    write_exact(op.out, first_row + row + r, first, columns,
                                sums + 2 * (row + r) * NR);
                else
                    epilogue(op,
                             direct ? row_of(op.out, first_row + row + r) + first : x + r * strip,
                             sums + (row + r) * NR, gap, first, columns,
                             outlier_of(op.in, first_row + row + r));
            if (!EXACT && !direct) write(first_row + row, x, count, strip);
        };
        // Adapters are added for the whole job at once, and its rows are finished after that.
        const auto done_now = [&](int row, int count) LAMBDA {
            if (!lora) done(row, count);
        };
        const int first_chunk = EXACT ? chunks * part / parts : 0,
                  end_chunk = EXACT ? chunks * (part + 1) / parts : 1;
        const GroupRange range =
            EXACT ? GroupRange{first_chunk * matrix.exact, end_chunk * matrix.exact} : GroupRange{};
        const int begin = EXACT ? 0 : panel_count * part / parts,
                  end = EXACT ? 1 : panel_count * (part + 1) / parts;
        count_work(pool, (end - begin) * panels.bytes * (end_chunk - first_chunk) / max(chunks, 1),
                   count);
        // The adapters' B arrives at an even pace, within the first 7/8 of the turns.
        Range* const factors = reinterpret_cast<Range*>(scratch + float_bytes);
        factors[0] = {};
        int listed = 0;
        if (lora && parts == 1)
            listed = lora->list(first_row, count, first_panel, panel_count, factors);
        Fetcher fetcher(factors, factors + listed,
                        panel_turns * panel_count * ceil_div(count, F::ROWS) * 7 / 8);
        for (int panel = begin; panel < end; panel++) {
            const auto if_last = [&](auto act) LAMBDA {
                return [=](int row, int count) LAMBDA {
                    if (parts == 1 && panel + 1 == end) act(row, count);
                };
            };
            multiply_panel<EXACT>(op, panels, first_panel + panel, first_row, count,
                                  reinterpret_cast<char*>(sums + (EXACT ? part : panel) * gap),
                                  reinterpret_cast<char*>(paused), if_last(soon), if_last(done_now),
                                  nullptr, range, listed ? &fetcher : nullptr);
        }
        if (parts == 1 ? !lora : !split.end_part(job)) return;
        if (EXACT && parts > 1)
            add_exact_parts(reinterpret_cast<double*>(sums), count * NR, parts, gap / 2);
        if (lora) lora->add<EXACT>(first_row, count, first_panel, panel_count, sums, gap);
        for (int row = 0; row < count; row += MR) done(row, min(MR, count - row));
    });
}

// `lora` is null, or adds each row's adapter.
void linear_with(Pool* pool, const Op& op, int rows, const LoraRows* lora) {
    if (!rows || !op.matrix.outputs) return;
    with_matmul_format(op.matrix.format, [&](auto f) {
        using F = decltype(f);
        if (op.matrix.exact) linear_in<F, true>(pool, op, rows, lora);
        else linear_in<F, false>(pool, op, rows, lora);
    });
}

void linear(Pool* pool, const Op& op, int rows) { linear_with(pool, op, rows, nullptr); }

// For an fp32 matrix of few columns, such as a router, between plain fp32 rows. Its chains cannot
// be cut, so where `linear` would leave threads idle a task takes one vector of a panel's columns.
void narrow_linear(Pool* pool, const Op& op, int rows) {
    constexpr int STEPS = TURN_STEPS<Float32>, LEAD_STEPS = 32;
    const int vectors = ceil_div(op.matrix.outputs, W), tiles = ceil_div(rows, MR),
              threads = pool_threads(pool);
    if (!vectors || threads <= 2 || ceil_div(vectors, NV) * max(1, rows / (4 * MR)) >= threads)
        return linear(pool, op, rows);
    const Panels<Float32> panels(op.matrix);
    const int steps = panels.steps(0);
    parallel(pool, vectors * tiles, 0, [&](int task, char*) {
        const int vector = task / tiles, first_row = task % tiles * MR,
                  count = min(MR, rows - first_row);
        const char *weights = op.matrix.data + vector / NV * panels.bytes + vector % NV * 4 * W,
                   *inputs = row_of<char>(op.in, first_row);
        count_work(pool, panels.bytes / NV, count);
        with_count<MR>(count, [&](auto n) LAMBDA {
            vf sums[n.value][1] = {};
            for (int done = 0; done < steps; done += STEPS)
                multiply_add<Float32>(sums, inputs + 4 * done, op.in.stride, Constant<STEPS>{},
                                      [&](int step, int) LAMBDA {
                                          const char* at = weights + (done + step) * 4 * NR;
                                          return fetch(at + LEAD_STEPS * 4 * NR), at;
                                      });
            UNROLL for (int r = 0; r < n.value; r++) {
                const vf sum = op.bias ? sums[r][0] + load(op.bias + vector * W) : sums[r][0];
                store(row_of(op.out, first_row + r) + vector * W,
                      first_lanes(sum, op.matrix.outputs - vector * W));
            }
        });
    });
}
