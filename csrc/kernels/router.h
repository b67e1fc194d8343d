// Choosing a row's experts from its router logits. The twin is `route` in ops/reference/experts.py.

INLINE vf sigmoid(vf x) { return 1.f / (1.f + exp(-x)); }

// Makes every key a number above -INF, so that choices are distinct even if the logits are NaN.
INLINE void bound_keys(float* keys, int count) {
    for (int i = 0; i < count; i += W) {
        const vf x = load(keys + i);
        store(keys + i, x > -__FLT_MAX__ ? x : splat(-__FLT_MAX__));
    }
}

// The index of the largest key, the lowest among equals, which it strikes out with -INF.
INLINE int take_best(float* keys, int count) {
    const int index = first_at_least(keys, largest(keys, count));
    keys[index] = -INF;
    return index;
}

// Strikes out the experts outside the best groups. `spare` holds twice the padded count.
void limit_to_groups(const Experts& layer, float* keys, float* spare) {
    const int count = layer.router.outputs, size = count / layer.groups;
    float* group_scores = spare + round_up(count, PAD);
    __builtin_memcpy(spare, keys, 4 * count);
    for (int group = 0; group < layer.groups; group++) {
        const int first = group * size;
        group_scores[group] = 0;
        for (int i = 0; i < layer.group_score_experts; i++)
            group_scores[group] += keys[first + take_best(spare + first, size)];
    }
    bound_keys(group_scores, layer.groups);
    for (int i = 0; i < layer.top_groups; i++) take_best(group_scores, layer.groups);
    for (int group = 0; group < layer.groups; group++)
        if (group_scores[group] != -INF)
            for (int i = 0; i < size; i++) keys[group * size + i] = -INF;
}

// Fills ids[top_k] and weights[top_k]. `scratch` holds four times the padded count of experts.
void route(const Experts& layer, const float* logits, float* scratch, int32_t* ids,
           float* weights) {
    const int count = layer.router.outputs, padded = round_up(count, PAD);
    float *scores = scratch, *keys = scores + padded;
    if (layer.sigmoid) {
        for (int i = 0; i < count; i += W) store(scores + i, sigmoid(load(logits + i)));
    } else {
        const float most = largest(logits, count);
        for (int i = 0; i < count; i += W) store(scores + i, exp(load(logits + i) - most));
        const float sum = sum_over(scores, count, [](vf y) LAMBDA { return y; });
        for (int i = 0; i < count; i += W) store(scores + i, load(scores + i) / sum);
    }
    // Logits are ordered as the scores are, without the ties that rounding gives those.
    const bool grouped = layer.top_groups < layer.groups;
    const float* ranked = grouped || layer.choice_bias ? scores : logits;
    for (int i = 0; i < count; i += W)
        store(keys + i,
              load(ranked + i) + (layer.choice_bias ? load(layer.choice_bias + i) : vf{}));
    bound_keys(keys, count);
    if (grouped) limit_to_groups(layer, keys, keys + padded);
    float sum = 0;
    for (int i = 0; i < layer.top_k; i++) sum += scores[ids[i] = take_best(keys, count)];
    const float divisor = layer.renormalize ? sum + 1e-20f : 1;  // sigmoids can all be zero
    for (int i = 0; i < layer.top_k; i++) weights[i] = scores[ids[i]] / divisor * layer.scale;
}
