// Loops that find what the machine can do at best, for benchmarks to compare against.

// Reads `bytes` once, on every thread. The result only keeps the loads alive.
int32_t read_memory(Pool* pool, const char* data, int64_t bytes) {
    constexpr int64_t PIECE = 1 << 20;
    int32_t result = 0;
    parallel(pool, bytes / PIECE, 0, [&](int64_t piece, char*) {
        vi sum{};
        for (const char *at = data + piece * PIECE, *end = at + PIECE; at < end; at += 64) {
            __builtin_prefetch(at + 4096, 0, 2);
            UNROLL for (int i = 0; i < 64; i += 4 * W) sum ^= load<vi>(at + i);
        }
        __atomic_fetch_xor(&result, lane_max(sum), __ATOMIC_RELAXED);
    });
    return result;
}

// Runs a format's multiply-add on registers alone, and returns the operations done.
int64_t do_arithmetic(Pool* pool, int format, int64_t rounds) {
    constexpr int CHAINS = W == 16 ? 24 : 10;
    const int tasks = 16 * pool_threads(pool);
    int64_t operations = 0;
    with_format(format, [&](auto f) {
        using F = decltype(f);
        parallel(pool, tasks, CHAINS * 4 * W, [&](int64_t, char* scratch) {
            typename F::Sum sums[CHAINS];
            const vi weights = vi(to_float(lanes() + 1) * 0.0123f);
            vi x = weights;
            UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = typename F::Sum(x + i);
            for (int64_t round = 0; round < rounds; round++)
                UNROLL for (int i = 0; i < CHAINS; i++) {
                    asm volatile("" : "+" VECTOR_REGISTER(x));  // so that no product is hoisted
                    sums[i] = F::add(sums[i], weights, x);
                }
            UNROLL for (int i = 0; i < CHAINS; i++) store(scratch + i * 4 * W, sums[i]);
        });
        operations = 2 * tasks * rounds * CHAINS * W * F::INPUTS / F::PARTS;
    });
    return operations;
}
