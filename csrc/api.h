// The C ABI, mirrored by gpt3dist/ops/native/abi.py. Nothing here knows what a model is.
#pragma once
#include <stddef.h>
#include <stdint.h>

constexpr int PAGE_TOKENS = 16;
// Groups of inputs, rows and heads are padded with zeros to this many elements: the widest vector.
constexpr int PAD = 16;

enum Status : int32_t { OK, BAD_PLAN, BAD_METADATA, OUT_OF_MEMORY, ABORTED };
enum Format : int32_t { F32, F16, BF16, I8, I4, F64, COMPRESSED };
// How a COMPRESSED matrix's codes become weights; see kernels/compressed.h.
enum Scaling : int32_t { SYMMETRIC, OFFSET, FP4, NESTED };
// How a checkpoint lays out a row's codes; see gpt3dist/ops/weight.py.
enum Encoding : int32_t {
    PLAIN,  // elements of a Format
    INT8_BYTES,
    FP8_BYTES,
    NIBBLES,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4_K,
    Q5_K,
    Q6_K,
    GGUF_MXFP4
};
// The values are `native_code` in the ACTIVATIONS table of gpt3dist/ops/interface.py.
enum Activation : int32_t {
    IDENTITY,
    GELU_TANH,
    GELU_ERF,
    SQUARED_RELU,
    SWIGLU,
    RELU,
    GEGLU_TANH,
    GEGLU_ERF,
    CLAMPED_SWIGLU
};
enum NormKind : int32_t { NO_NORM, LAYER_NORM, RMS_NORM };
enum OpKind : int32_t {
    WORDS,
    POSITIONS,
    LINEAR,
    REDUCE,
    ADD_NORM,
    ATTENTION,
    TAKE_OUTPUTS,
    REFINE,
    SYNC,
    EXPERTS,
    CLAMP,
    SOFTCAP,
    HEAD_SQUARES,
    NORM_ACROSS_HEADS,
    LORA_SHRINK,
    LORA_EXPAND
};

// Activations. A row is `width` values in padded groups of `group_size`; an I8 row ends with a
// GroupInfo for each group. Producers write the format that the consuming matmul reads.
struct Buffer {
    char* data;
    int64_t stride;  // bytes
    int32_t format, width, group_size;
    int32_t outputs_only;  // it has a row for each output of the plan, not for each token
    // The byte in a row at which it has an Outlier (kernels/outlier.h), or 0. Only whole rows can
    // be written with one.
    int32_t outlier;
    int32_t hadamard;  // this and the next two are the consuming Matrix's
    const float* gain;
    const int32_t* order;
};

struct Coding {
    int32_t bits, scaling;
    int32_t run;  // inputs that share a stored scale: a power of two
};

// A strided [rows, inputs] matrix as stored in a checkpoint.
struct StoredMatrix {
    const char* data;
    const float* scales;  // [rows] when I8
    int64_t row_stride,
        input_stride;  // elements; unless PLAIN, bytes between rows and 32-bit words
    int32_t format, rows;
    int32_t encoding;  // the rest is unused if it is PLAIN
    Coding coding;
    int32_t row_bytes, held,
        skip;                    // a row holds `held` inputs, of which the first `skip` are unused
    int32_t groups, group_size;  // of the held inputs
    const int32_t* group_index;  // each held input's group, or null if they are consecutive
    // [rows, groups], unless they are inside the rows. Offsets may be null.
    const float *group_scales, *group_offsets;
    int64_t scale_row_stride, scale_stride;  // bytes
};

// Weights in panels of output columns; see kernels/formats.h.
struct Matrix {
    char* data;
    int32_t format, outputs, inputs;
    int32_t group_size;  // inputs that are padded together and, in a scaled format, share a scale
    // The groups in a chunk, or 0. Chunks' sums are added exactly, so that ranks may divide them in
    // any way. Only a COMPRESSED matrix has several.
    int32_t exact;
    int32_t gated;  // panels alternate between two matrices of `outputs` columns each
    // Blocks of inputs are mixed by a Hadamard matrix before they are quantized, on both sides of
    // the matmul. That leaves its result as it is, and spreads an outlier over its neighbours.
    int32_t hadamard;
    // The rest is for COMPRESSED.
    Coding coding;
    int32_t search;  // rounding to NESTED looks for the least error
    // [inputs], padded, or null. Activations are multiplied by it, and the weights were divided.
    const float* gain;
    // [inputs], or null: the matrix's input k is the activations' order[k]. Only whole rows can be
    // written so, in groups of at most 32.
    const int32_t* order;
};

struct Norm {
    const float *gain, *bias;  // either may be null
    float epsilon;
    int32_t kind;
};

struct Attention {
    char* memory;  // this layer's part of page 0: keys, then values, for each KV head
    int64_t page_stride;
    const int32_t* first_head;  // [kv_heads + 1]: each KV head's query heads
    const float* rotation;      // the RoPE table, [entries, 2, pairs], or null
    Norm query_norm, key_norm;
    float scale;
    int32_t format, head_size, kv_heads, window, pairs, interleaved, kv_group;
};

// See Attention and Alibi in gpt3dist/ops/interface.py. All zeros change nothing.
struct ScoreAdjustments {
    const float *slopes, *sinks;  // for each query head, or null
    float softcap, alibi_scale;
    int32_t alibi_bf16;
};

// Where this rank's heads are among the model's, for a norm across them all.
struct HeadsNorm {
    int32_t first, count, total;  // query heads
    int32_t first_kv, copied_kv;  // an earlier rank counts the first `copied_kv` key heads
};

// A barrier, at the start of the memory that one host's ranks share.
struct Barrier {
    alignas(64) uint32_t arrived;
    alignas(64) uint32_t round;
    uint32_t sleepers, aborted;
};

struct Peers {
    Barrier* barrier;     // null for a rank that sums alone
    char* sums;           // [rows, width] fp32, shared
    int64_t slot_stride;  // bytes from one rank's partial sums to the next's
    int32_t rank, size, may_spin;
};

struct Experts;   // see experts.h
struct LoraBank;  // see lora.h

struct Op {
    int32_t kind, activation;
    int32_t first_id;
    float factor;         // the limit of CLAMP and SOFTCAP; ADD_NORM's multiplier, or 0 for none
    Buffer in, residual;  // or another second input, such as the output gate of ATTENTION
    Buffer out, out_f32, total;  // unwanted results have no data
    Matrix matrix;
    StoredMatrix table;  // looked up in place of `matrix` when it has data
    const float* bias;
    Norm norm;
    union {
        Attention attention;
        const Experts* experts;
        const LoraBank* lora;
    };
    union {
        Peers peers;
        ScoreAdjustments scores;
        HeadsNorm heads;
    };
};

// The most that a plan may hold or name.
struct Bounds {
    int32_t rows, outputs, positions, pages;
};

// See gpt3dist/ops/selection.py.
struct SamplingRecord {
    uint64_t key;
    int32_t row;
    float temperature;
    int32_t top_k;
    float top_p, min_p, score, penalty;
    int32_t mask, seen[2], banned[2], allowed[2];
};
constexpr int32_t NOT_FINITE = -1, NONE_LEFT = -2;

// An entry of a sparse [records, vocabulary] matrix that is added to the logits.
struct LogitBias {
    int32_t record, id;
    float value;
};

struct SamplingMetadata {
    const SamplingRecord* records;
    const int32_t* ids;
    const uint32_t* masks;
    int32_t count, id_count, mask_count, bias_count;
    const LogitBias* biases;  // in order of record
};

struct Choice {
    int32_t parent, token;
    float score, logprob;
};
