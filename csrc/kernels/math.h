// Element-wise functions. Tails are padded vectors, so every element takes the same path.

// Horner's rule, highest power first.
template <class... Rest> INLINE vf polynomial(vf x, float first, Rest... rest) {
    vf sum = splat(first);
    ((sum = fma(sum, x, splat(rest))), ...);
    return sum;
}

constexpr float LOG2_E = 1.44269504f;

// 2^x with a relative error below 2e-7, or 1e-4 if ROUGH. Results under 2^-115 are 0, which keeps
// products clear of subnormals.
template <bool ROUGH = false> INLINE vf exp2(vf x) {
    const auto of_fraction = [](vf f) LAMBDA {
        if (ROUGH) return polynomial(f, 0.0770670843f, 0.227644944f, 0.695116798f, 1.f);
        return polynomial(f, 0.00186713075f, 0.00901702885f, 0.0557999142f, 0.24016445f,
                          0.693151312f, 1.f);
    };
#if X86_512
    const __mmask16 kept = _mm512_cmp_ps_mask(x, splat(-115.f), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(
        kept, of_fraction(_mm512_reduce_ps(x, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC)), x);
#else
    const vf bounded = x > 127.f ? splat(127.f) : x;
    const vf shifted = bounded - 0.5f + 0x1.8p23f;  // the whole part is in the low bits
    const vf power = vf((vu(shifted) << 23) + 0x3f800000u);
    return x < -115.f ? vf{} : of_fraction(bounded - (shifted - 0x1.8p23f)) * power;
#endif
}

INLINE vf exp(vf x) { return exp2(x * LOG2_E); }

INLINE vf times_sigmoid(vf x, vf of) { return x / (1.f + exp2(of * -LOG2_E)); }

INLINE vf silu(vf x) { return times_sigmoid(x, x); }

// These keep a NaN.
INLINE vf at_most(vf x, float limit) { return x > limit ? splat(limit) : x; }
INLINE vf clamp(vf x, float limit) { return x < -limit ? splat(-limit) : at_most(x, limit); }

// Near zero the exponential form cancels, so the Taylor series takes over.
INLINE vf tanh(vf x) {
    const vf series = x * polynomial(x * x, 62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1.f);
    return magnitude(x) < 0.25f ? series : 1.f - 2.f / (1.f + exp2(x * (2 * LOG2_E)));
}

INLINE vf clamped_swiglu(vf gate, vf up) {
    constexpr float LIMIT = 7;
    gate = at_most(gate, LIMIT);
    return times_sigmoid(gate, gate * 1.702f) * (clamp(up, LIMIT) + 1.f);
}

// (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)).
INLINE vf gelu_tanh(vf x) {
    return x / (1.f + exp2(x * polynomial(x * x, -0.0713548163f * LOG2_E, -1.59576912f * LOG2_E)));
}

// erfc by Abramowitz and Stegun 7.1.26: absolute error below 1.5e-7.
INLINE vf gelu_erf(vf x) {
    const vf z = magnitude(x) * 0.707106781f, t = 1.f / fma(z, splat(0.3275911f), splat(1.f));
    const vf p =
        polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
    const vf tail = 0.5f * p * t * exp(-z * z);
    return x * (x < 0.f ? tail : 1.f - tail);
}

// The Hadamard transform across vectors, without its factor of N^-1/2.
template <int N> INLINE void butterflies(vf (&x)[N]) {
    UNROLL for (int half = 1; half < N; half *= 2) UNROLL for (int pair = 0; pair < N / 2; pair++) {
        const int i = pair + pair / half * half;
        const vf a = x[i], b = x[i + half];
        x[i] = a + b, x[i + half] = a - b;
    }
}

// The orthogonal transform of a block of N inputs, which is its own inverse: a vector for each...
template <int N> INLINE void hadamard_vectors(vf (&x)[N]) {
    butterflies(x);
    UNROLL for (int i = 0; i < N; i++) x[i] *= 1 / __builtin_sqrtf(N);
}

// ...or a lane for each.
template <int VECTORS> INLINE void hadamard_lanes(vf (&x)[VECTORS]) {
    UNROLL for (int i = 0; i < VECTORS; i++) {
        x[i] *= 1 / __builtin_sqrtf(VECTORS * W);
        UNROLL for (int half = 1; half < W; half *= 2) x[i] =
            fma(x[i], (lanes() & half) != 0 ? splat(-1.f) : splat(1.f),
                pick(x[i], x[i], lanes() ^ half));
    }
    butterflies(x);
}

constexpr int HADAMARD_BLOCK = 64;

// Calls body(Constant<N>, first) for the blocks of a padded group: long ones while they fit.
template <class Body> INLINE void for_blocks(int padded, Body body) {
    int first = 0;
    for (; first + HADAMARD_BLOCK <= padded; first += HADAMARD_BLOCK)
        body(Constant<HADAMARD_BLOCK>{}, first);
    for (; first < padded; first += PAD) body(Constant<PAD>{}, first);
}

// The sum of term(x[i]) over x[0, width), which is padded. Four chains hide the adder's latency.
template <class Term> INLINE float sum_over(const float* x, int width, Term term) {
    vf sums[4] = {};
    int i = 0;
    for (; i + 4 * W <= width; i += 4 * W)
        UNROLL for (int v = 0; v < 4; v++) sums[v] += term(load(x + i + v * W));
    for (; i < width; i += W) sums[0] += first_lanes(term(load(x + i)), width - i);
    return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Normalizes x[0, width) in place; x is padded to whole vectors.
INLINE void normalize(float* x, int width, const Norm norm) {
    float mean = 0, scale = 1;
    if (norm.kind == LAYER_NORM) mean = sum_over(x, width, [](vf y) LAMBDA { return y; }) / width;
    if (norm.kind != NO_NORM) {
        const float squares =
            sum_over(x, width, [=](vf y) LAMBDA { return (y - mean) * (y - mean); });
        scale = 1 / __builtin_sqrtf(squares / width + norm.epsilon);
    }
    if (!norm.gain) return;
    for (int i = 0; i < width; i += W) {
        const vf y = (load(x + i) - mean) * scale * load(norm.gain + i);
        store(x + i, norm.bias ? y + load(norm.bias + i) : y);
    }
}
