// Element-wise functions. Tails are padded vectors, so every element takes the same path.

// Horner's rule, highest power first.
template <class... Rest> INLINE vf polynomial(vf x, float first, Rest... rest) {
    vf sum = splat(first);
    ((sum = fma(sum, x, splat(rest))), ...);
    return sum;
}

// Relative error below 2e-7. Results under e^-80 are 0, which keeps products clear of subnormals.
INLINE vf exp(vf x) {
    const vf bounded = x > 88.f ? splat(88.f) : x;
    const vf shifted = fma(bounded, splat(1.44269504f), splat(0x1.8p23f));  // n in the low bits
    const vf n = shifted - 0x1.8p23f;
    const vf r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
    const vf p = polynomial(r, 1.38146e-3f, 8.36871e-3f, 4.166839e-2f, 0.16666521f, 0.49999994f, 1.f, 1.f);
    return x < -80.f ? vf{} : p * vf((vu(shifted) << 23) + 0x3f800000u);
}

INLINE vf times_sigmoid(vf x, vf of) { return x / (1.f + exp(-of)); }

// (1 + tanh(u)) / 2 is sigmoid(2u).
INLINE vf gelu_tanh(vf x) {
    return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

// erfc by Abramowitz and Stegun 7.1.26: absolute error below 1.5e-7.
INLINE vf gelu_erf(vf x) {
    const vf z = magnitude(x) * 0.707106781f, t = 1.f / fma(z, splat(0.3275911f), splat(1.f));
    const vf p = polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
    const vf tail = 0.5f * p * t * exp(-z * z);
    return x * (x < 0.f ? tail : 1.f - tail);
}

// The Hadamard transform across vectors, without its factor of N^-1/2.
template <int N> INLINE void butterflies(vf (&x)[N]) {
    UNROLL for (int half = 1; half < N; half *= 2)
        UNROLL for (int i = 0; i < N; i++) {
            if (i & half) continue;
            const vf a = x[i], b = x[i + half];
            x[i] = a + b, x[i + half] = a - b;
        }
}

// The orthogonal transform of PAD inputs, which is its own inverse: a vector for each input...
static_assert(PAD == 16);
INLINE void rotate_vectors(vf (&x)[PAD]) {
    butterflies(x);
    UNROLL for (int i = 0; i < PAD; i++) x[i] *= 0.25f;
}

// ...or a lane for each.
INLINE void rotate_lanes(vf (&x)[PAD / W]) {
    UNROLL for (int i = 0; i < PAD / W; i++) {
        x[i] *= 0.25f;
        UNROLL for (int half = 1; half < W; half *= 2)
            x[i] = fma(x[i], (lanes() & half) != 0 ? splat(-1.f) : splat(1.f), pick(x[i], x[i], lanes() ^ half));
    }
    butterflies(x);
}

// Normalizes x[0, width) in place; x is padded to whole vectors.
INLINE void normalize(float* x, int width, const Norm& norm) {
    float mean = 0, scale = 1;
    if (norm.kind == LAYER_NORM) {
        vf sum{};
        for (int i = 0; i < width; i += W) sum += first_lanes(load(x + i), width - i);
        mean = lane_sum(sum) / width;
    }
    if (norm.kind != NO_NORM) {
        vf squares{};
        for (int i = 0; i < width; i += W) {
            const vf centred = first_lanes(load(x + i) - mean, width - i);
            squares = fma(centred, centred, squares);
        }
        scale = 1 / __builtin_sqrtf(lane_sum(squares) / width + norm.epsilon);
    }
    if (!norm.gain) return;
    for (int i = 0; i < width; i += W) {
        const vf y = (load(x + i) - mean) * scale * load(norm.gain + i);
        store(x + i, norm.bias ? y + load(norm.bias + i) : y);
    }
}
