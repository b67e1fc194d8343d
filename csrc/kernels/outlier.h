// An activation that dwarfs the rest of its row is multiplied apart from it, as in LLM.int8().
//
// A sequence's first token has such a massive activation in most models. Left in an int8 row, it
// would set a scale at which the other inputs round to almost nothing.

// Follows the GroupInfos of a row.
struct Outlier {
    int32_t input;
    float value;  // 0 if the row has none
};

// Of the row's sum of squares. 0.4 takes in many ordinary rows, and lowers the error of SmolLM2's
// and Granite's log-probabilities by under 5%.
constexpr float OUTLIER_SHARE = 0.8f;

// Zeroes the outlier in x[0, width), which is padded to whole vectors.
INLINE Outlier take_outlier(float* x, int width) {
    vf squares{}, most{};
    for (int i = 0; i < width; i += W) {
        const vf y = first_lanes(load(x + i), width - i);
        squares = fma(y, y, squares), most = larger(most, y * y);
    }
    const float largest = lane_max(most);
    if (!(largest > OUTLIER_SHARE * lane_sum(squares))) return {};  // as for a NaN or an infinity
    Outlier outlier{};
    while (x[outlier.input] * x[outlier.input] != largest) outlier.input++;
    outlier.value = x[outlier.input], x[outlier.input] = 0;
    return outlier;
}

// Row k is the Hadamard transform of input k alone, as int8 levels. A short block's is its start.
constexpr struct HadamardSigns {
    alignas(64) char rows[HADAMARD_BLOCK][HADAMARD_BLOCK]{};
    constexpr HadamardSigns() {
        for (int k = 0; k < HADAMARD_BLOCK; k++)
            for (int i = 0; i < HADAMARD_BLOCK; i++) rows[k][i] = __builtin_parity(k & i) ? -1 : 1;
    }
} HADAMARD_SIGNS;

// Adds an outlier's products with some panels of an I8 matrix to their `sums`, `gap` floats apart.
// Only the weights of its own Hadamard block are read.
__attribute__((noinline)) void add_outlier(const Matrix& matrix, const Outlier outlier,
                                           int first_panel, int count, float* sums, int64_t gap) {
    const Panels<Int8> panels(matrix);
    const int group = outlier.input / matrix.group_size, input = outlier.input % matrix.group_size,
              group_steps = panels.steps(group),
              in_long_blocks = group_steps * Int8::INPUTS / HADAMARD_BLOCK * HADAMARD_BLOCK,
              size = input < in_long_blocks ? HADAMARD_BLOCK : PAD, within = input % size;
    // Only the first row of signs has a sum other than 0.
    const GroupInfo info{outlier.value / __builtin_sqrtf(size), 0, within ? 0 : -128 * size};
    const char* steps = matrix.data + first_panel * panels.bytes + group * panels.group_bytes;
    for (; count--; steps += panels.bytes, sums += gap) {
        const auto vector_at = [&](int step, int v)
                                   LAMBDA { return steps + (step * NV + v) * 4 * W; };
        vi products[1][NV];
        UNROLL for (int v = 0; v < NV; v++) products[0][v] = Int8::start(info);
        for (int i = 0; i < size; i += PAD) {
            const int first_step = (input - within + i) / Int8::INPUTS;
            multiply_add<Int8>(
                products, HADAMARD_SIGNS.rows[within] + i, 0, Constant<PAD / Int8::INPUTS>{},
                [&](int step, int v) LAMBDA { return vector_at(first_step + step, v); });
        }
        UNROLL for (int v = 0; v < NV; v++) {
            const vf scales = load(vector_at(group_steps, v));
            store(sums + v * W, load(sums + v * W) + Int8::finish(products[0][v], scales, info, 1));
        }
    }
}
