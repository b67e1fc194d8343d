// Writing activations in the format that their consumer reads.

INLINE int element_bytes(int format) {
    return format == F64 ? 8 : format == F32 ? 4 : format == I8 ? 1 : 2;
}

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

// Pads a group with zeros, applies any gains and then the Hadamard transform if asked, and returns
// the largest size in each lane.
INLINE vi prepare_group(float* x, int count, bool hadamard, const float* gain = nullptr) {
    const int padded = round_up(count, PAD);
    if (count < padded) write_floats<F32>(reinterpret_cast<char*>(x), 0, x, count);
    vi most{};
    for_blocks(padded, [&](auto n, int i) LAMBDA {
        vf block[n.value / W];
        UNROLL for (int v = 0; v < n.value / W; v++) block[v] = load(x + i + v * W);
        if (gain) UNROLL for (int v = 0; v < n.value / W; v++) block[v] *= load(gain + i + v * W);
        if (hadamard) hadamard_lanes(block);
        UNROLL for (int v = 0; v < n.value / W; v++) {
            store(x + i + v * W, block[v]);
            most = max(most, size_bits(block[v]));
        }
    });
    return most;
}

// Writes a group as int8 levels, given its largest size. Returns the lanes of the levels' sum.
INLINE vu quantize_group(char* to, const float* x, int padded, vi most) {
    const vf inverse = 127.f / larger(vf(most), splat(1e-30f));
    const auto levels = [&](int i) LAMBDA { return nearest_int(load(x + i) * inverse); };
    vu sum{};
    int i = 0;
    for (; i + 4 * W <= padded; i += 4 * W) {
        const vi four[] = {levels(i), levels(i + W), levels(i + 2 * W), levels(i + 3 * W)};
        store(to + i, to_bytes(four));
        sum += vu(four[0] + four[1]) + vu(four[2] + four[3]);
    }
    for (; i < padded; i += W) store(to + i, narrow(levels(i))), sum += vu(levels(i));
    return sum;
}

INLINE GroupInfo group_info(vi most, uint32_t level_sum) {
    const float scale = vf(most)[0] / 127;
    return {scale, scale * int32_t(level_sum), int32_t(-level_sum * 128)};
}

// A row's Outlier, or null if the buffer has none.
INLINE Outlier* outlier_of(const Buffer& buffer, int row) {
    if (!buffer.outlier) return nullptr;
    return reinterpret_cast<Outlier*>(row_of<char>(buffer, row) + buffer.outlier);
}

// Writes columns [first, first + count) of any row. Rows of int8 take whole groups.
struct RowWriter {
    const Buffer buffer;
    const Groups groups;
    const int first, count, first_group, infos;

    RowWriter(const Buffer& buffer, int first, int count)
        : buffer(buffer),
          groups(buffer.width, max(buffer.group_size, 1)),
          first(first),
          count(count),
          first_group(first / groups.size),
          infos(groups.padded_width() * element_bytes(buffer.format)) {}

    bool gapless() const { return groups.padded == groups.size; }

    INLINE void prepare(int row) const {
        const int size = element_bytes(buffer.format);
        prefetch_bytes<true>(row_of<char>(buffer, row) + first * size, count * size);
        if (buffer.format == I8)
            prefetch_bytes<true>(
                row_of<char>(buffer, row) + infos + first_group * sizeof(GroupInfo), 1);
    }

    // Up to MR rows, `gap` floats apart in x, which is padded to PAD and may be overwritten.
    void operator()(int row, float* x, int rows = 1, int64_t gap = 0) const {
        if (buffer.format == I8 && !buffer.hadamard && groups.size <= SHORT_GROUP) {
            for (int r = 0; r < rows; r++) quantize_short(row + r, x + r * gap);
            return;
        }
        if (buffer.format == I8) return quantize(row, x, rows, gap);
        for (int group = first_group, done = 0; done < count; group++) {
            const int at = gapless() ? first : group * groups.padded,
                      length = gapless() ? count : groups.length(group);
            for (int r = 0; r < rows; r++) {
                char* to = row_of<char>(buffer, row + r);
                // Padding must not reach the next columns, which another thread may have written.
                if (buffer.format == F32 && gapless() && count % PAD && at + count < buffer.width)
                    __builtin_memcpy(to + 4 * at, x + r * gap, 4 * count);
                else if (buffer.format == F32)
                    write_floats<F32>(to, at, x + r * gap + done, length);
                else write_floats<BF16>(to, at, x + r * gap + done, length);
            }
            done += length;
        }
    }

private:
    static constexpr int SHORT_GROUP = 32;

    // A short group stays in registers, and the processor overlaps it with the next. x is kept.
    void quantize_short(int row, const float* x) const {
        constexpr int VECTORS = SHORT_GROUP / W;
        char* const to = row_of<char>(buffer, row);
        const int32_t* const order = buffer.order;
        const int64_t size = groups.size, padded = groups.padded, total = count, info_at = infos;
        for (int64_t group = first_group, done = 0; done < total; group++, done += size) {
            const int length = min(size, total - done);
            const float* from = x + done;
            alignas(64) float copy[SHORT_GROUP];
            if (order || length % PAD) {
                UNROLL for (int v = 0; v < VECTORS; v++) store(copy + v * W, vf{});
                for (int i = 0; i < length; i++) copy[i] = order ? x[order[done + i]] : from[i];
                from = copy;
            }
            const auto each = [&](auto body) LAMBDA {
                UNROLL for (int i = 0; i < PAD; i += W) body(i);
                if (length > PAD) UNROLL for (int i = PAD; i < SHORT_GROUP; i += W) body(i);
            };
            vi most[1] = {};
            vu sum{};
            each([&](int i) LAMBDA { most[0] = max(most[0], size_bits(load(from + i))); });
            lane_maxima(most);
            const vf inverse = 127.f / larger(vf(most[0]), splat(1e-30f));
            each([&](int i) LAMBDA {
                const vi levels = nearest_int(load(from + i) * inverse);
                store(to + group * padded + i, narrow(levels)), sum += vu(levels);
            });
            store(to + info_at + group * sizeof(GroupInfo), group_info(most[0], lane_sum(sum)));
        }
    }

    // Quantizing a group is a long chain of steps, so the rows take each step together.
    void quantize(int row, float* x, int rows, int64_t gap) const {
        char* const to = row_of<char>(buffer, row);
        const int64_t stride = buffer.stride, group_bytes = groups.padded;
        for (int r = 0; buffer.outlier && r < rows; r++)
            *outlier_of(buffer, row + r) = take_outlier(x + r * gap, count);
        for (int group = first_group, done = 0; done < count; done += groups.length(group++)) {
            const int length = groups.length(group), padded = round_up(length, PAD);
            // Padding a group overwrites the start of the next, which is put back afterwards.
            const int overwritten = done + length < count ? padded - length : 0;
            float kept[MR][PAD];
            for (int r = 0; overwritten && r < rows; r++)
                __builtin_memcpy(kept[r], x + r * gap + done + length, 4 * overwritten);
            vi most[MR];
            vu sums[MR];
            UNROLL for (int r = 0; r < MR; r++) most[r] = vi{}, sums[r] = vu{};
            for (int r = 0; r < rows; r++)
                most[r] = prepare_group(x + r * gap + done, length, buffer.hadamard,
                                        buffer.gain ? buffer.gain + first + done : nullptr);
            lane_maxima(most);
            for (int r = 0; r < rows; r++)
                sums[r] = quantize_group(to + r * stride + group * group_bytes, x + r * gap + done,
                                         padded, most[r]);
            lane_sums(sums);
            for (int r = 0; overwritten && r < rows; r++)
                __builtin_memcpy(x + r * gap + done + length, kept[r], 4 * overwritten);
            for (int r = 0; r < rows; r++)
                store(to + r * stride + infos + group * sizeof(GroupInfo),
                      group_info(most[r], sums[r][0]));
        }
    }
};
