// Writing activations in the format that their consumer reads.

INLINE int element_bytes(int format) {
    return format == F64 ? 8 : format == F32 || format == PAIRED ? 4 : format == I8 ? 1 : 2;
}

INLINE bool is_scaled(int format) { return format == I8 || format == PAIRED; }

template <class T = float> INLINE T* row_of(const Buffer& buffer, int64_t row) {
    return reinterpret_cast<T*>(buffer.data + row * buffer.stride);
}

template <Format FORMAT> INLINE void write_vector(char* row, int index, vf x) {
    if constexpr (FORMAT == BF16) store(row + 2 * index, to_bf16(x));
    else store(row + 4 * index, x);
}

// Writes `count` values and the zeros that pad them.
template <Format FORMAT> INLINE void write_floats(char* row, int first, const float* x, int count) {
    int i = 0;
    for (; i + W <= count; i += W) write_vector<FORMAT>(row, first + i, load(x + i));
    for (; i < round_up(count, PAD); i += W)
        write_vector<FORMAT>(row, first + i, first_lanes(load(x + i), count - i));
}

INLINE vi size_bits(vf x) { return vi(magnitude(x)); }  // ordered like sizes, with NaN on top

// Pads a run with zeros, rotates it if asked, and returns its largest size in every lane.
INLINE vi prepare_run(float* x, int count, bool rotated) {
    const int padded = round_up(count, PAD);
    for (int i = count; i < padded; i++) x[i] = 0;
    vi most{};
    for_blocks(padded, [&](auto n, int i) LAMBDA {
        vf block[n.value / W];
        UNROLL for (int v = 0; v < n.value / W; v++) block[v] = load(x + i + v * W);
        if (rotated) rotate_lanes(block);
        UNROLL for (int v = 0; v < n.value / W; v++) {
            store(x + i + v * W, block[v]);
            most = max(most, size_bits(block[v]));
        }
    });
    return splat(lane_max(most));
}

INLINE RunInfo quantize_run(char* to, const float* x, int padded, vi most) {
    const float scale = vf(most)[0] / 127;
    const vf inverse = 127.f / larger(vf(most), splat(1e-30f));
    vi sum{};
    for (int i = 0; i < padded; i += W) {
        const vi levels = nearest_int(load(x + i) * inverse);
        store(to + i, __builtin_convertvector(levels, vb));
        sum += levels;
    }
    const uint32_t total = lane_sum(vu(sum));
    return {scale, scale * int32_t(total), int32_t(-total * Int8::BIAS)};
}

INLINE RunInfo pair_run(char* to, const float* x, int padded, vi most) {
    const vf scale = Paired::scale_of(most), inverse = Paired::inverse_of(scale);
    vf products{};
    for (int i = 0; i < padded; i += W) {
        const vf y = load(x + i) * inverse;
        store(to + 4 * i, y);
        products = fma(y, pick(y, y, lanes() ^ 1), products);
    }
    return {scale[0], lane_sum(lanes() % Paired::GROUP == 0 ? products : vf{}), 0};
}

// Writes columns [first, first + count) of any row. Scaled rows take whole runs.
struct RowWriter {
    const Buffer buffer;
    const Runs runs;
    const int first, count, first_run, infos;

    RowWriter(const Buffer& buffer, int first, int count)
        : buffer(buffer),
          runs(buffer.width, max(buffer.run, 1)),
          first(first),
          count(count),
          first_run(first / runs.run),
          infos(runs.padded_width() * element_bytes(buffer.format)) {}

    INLINE void prepare(int row) const {
        const int size = element_bytes(buffer.format);
        prefetch_bytes<true>(row_of<char>(buffer, row) + first * size, count * size);
        if (is_scaled(buffer.format))
            prefetch_bytes<true>(row_of<char>(buffer, row) + infos + first_run * sizeof(RunInfo),
                                 1);
    }

    // Up to MR rows, `gap` floats apart in x, which is padded to PAD and may be overwritten.
    // Scaling a run is a long chain of steps, so the rows take each step together.
    void operator()(int row, float* x, int rows = 1, int64_t gap = 0) const {
        const bool gapless = !is_scaled(buffer.format) && runs.padded == runs.run;
        for (int run = first_run, done = 0; done < count; run++) {
            const int at = gapless ? first : run * runs.padded;
            const int length = gapless ? count : runs.length(run), padded = round_up(length, PAD);
            vi most[MR];
            for (int r = 0; r < rows && is_scaled(buffer.format); r++)
                most[r] = prepare_run(x + r * gap + done, length, buffer.rotated);
            for (int r = 0; r < rows; r++) {
                char* to = row_of<char>(buffer, row + r);
                const float* from = x + r * gap + done;
                if (buffer.format == F32) write_floats<F32>(to, at, from, length);
                else if (buffer.format == BF16) write_floats<BF16>(to, at, from, length);
                else
                    store(to + infos + run * sizeof(RunInfo),
                          buffer.format == PAIRED ? pair_run(to + 4 * at, from, padded, most[r])
                                                  : quantize_run(to + at, from, padded, most[r]));
            }
            done += length;
        }
    }
};
