// Operators that take each row by itself.

// Calls body(row, scratch), on several threads if that is worth waking them.
template <class Body> void for_rows(Pool* pool, int first, int end, int width, Body body) {
    constexpr int TASK_ELEMENTS = 4096;
    const int each = max(1, TASK_ELEMENTS / max(width, 1));
    parallel(pool, ceil_div(end - first, each), 4 * (width + 2 * PAD),
             [&](int64_t task, char* scratch) {
                 for (int row = first + task * each, stop = min(end, row + each); row < stop; row++)
                     body(row, reinterpret_cast<float*>(scratch));
             });
}

// Embedding rows; zero for ids that another rank holds.
void lookup(Pool* pool, const Op& op, const int32_t* ids, int rows) {
    const StoredMatrix& table = op.table;
    const int width = op.out.width, held = table.data ? table.rows : op.matrix.outputs;
    for_rows(pool, 0, rows, width, [&](int row, float*) {
        const int64_t id = int64_t(ids[row]) - op.first_id;
        float* x = row_of(op.out, row);
        __builtin_memset(x, 0, 4 * round_up(width, PAD));
        if (id < 0 || id >= held) return;
        if (table.data) {
            for (int i = 0; i < width; i += W)
                store(x + i, gather_stored(stored_at(table, id, i), table.format, 1, width - i));
        } else {
            read_column(x, op.matrix, id);
        }
    });
}

void add_norm(Pool* pool, const Op& op, int rows) {
    const int width = op.in.width;
    const RowWriter out(op.out, 0, width), out_f32(op.out_f32, 0, width);
    for_rows(pool, 0, rows, width, [&](int row, float* x) {
        const float *update = row_of(op.in, row), *bias = op.bias;
        const float* residual = op.residual.data ? row_of(op.residual, row) : nullptr;
        float* total = op.total.data ? row_of(op.total, row) : x;
        const int64_t next = row + 1 < rows ? op.in.stride / 4 : 0;
        const float factor = op.factor;
        if (op.out.data) out.prepare(row);
        for (int i = 0, end = width; i < end; i += W) {
            __builtin_prefetch(update + next + i), __builtin_prefetch(total + next + i, 1);
            vf sum = load(update + i);
            if (bias) sum += load(bias + i);
            if (factor) sum *= factor;
            if (residual) sum += load(residual + i);
            store(x + i, sum), store(total + i, sum);
        }
        normalize(x, width, op.norm);
        if (op.out_f32.data) out_f32(row, x);
        if (op.out.data) out(row, x);
    });
}

// The all-reduce: adds the ranks' partial sums, exact fp64 or plain fp32, which lie in shared
// memory.
bool reduce(Pool* pool, const Op& op, int rows) {
    const Peers& peers = op.peers;
    const int width = round_up(op.in.width, PAD), terms = peers.barrier ? peers.size : 1;
    const auto sum_rows = [&](const Buffer& to, int first, int end) {
        for_rows(pool, first, end, width, [&](int row, float*) {
            const char* from = row_of<char>(op.in, row) - peers.rank * peers.slot_stride;
            const auto total = [&](auto sum, int offset) LAMBDA {
                for (int rank = 0; rank < terms; rank++)
                    sum += load<decltype(sum)>(from + rank * peers.slot_stride + offset);
                return sum;
            };
            float* x = row_of(to, row);
            if (op.in.format == F64)
                for (int i = 0; i < width; i += W / 2) store_exact_sum(x + i, total(vd{}, 8 * i));
            else
                for (int i = 0; i < width; i += W) store(x + i, total(vf{}, 4 * i));
        });
    };
    if (peers.barrier && !barrier_wait(peers)) return false;
    if (terms <= 2 || rows < 2 * terms) return sum_rows(op.out, 0, rows), true;
    // With many rows it pays to have two barriers, and sum each row on one rank only.
    Buffer shared = op.out;
    shared.data = peers.sums;
    sum_rows(shared, rows * peers.rank / terms, rows * (peers.rank + 1) / terms);
    if (!barrier_wait(peers)) return false;
    for_rows(pool, 0, rows, width, [&](int row, float*) {
        __builtin_memcpy(row_of(op.out, row), row_of(shared, row), 4 * width);
    });
    return true;
}
