// Compiled once for each instruction set, with -DISA=name. Everything but the table is private
// to this file and uses no standard library, so the linker cannot mix code of different sets.
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "experts.h"
#include "lora.h"
#include "runtime.h"

namespace {
// Each builds on those before it.
// clang-format off
#include "kernels/vector.h"
#include "kernels/math.h"
#include "kernels/formats.h"
#include "kernels/fetch.h"
#include "kernels/outlier.h"
#include "kernels/buffer.h"
#include "kernels/compressed.h"
#include "kernels/stored_codes.h"
#include "kernels/pack.h"
#include "kernels/compress.h"
#include "kernels/pack_draft.h"
#include "kernels/linear.h"
#include "kernels/levels_tile.h"
#include "kernels/nested_tile.h"
#include "kernels/compressed_linear.h"
#include "kernels/tasks.h"
#include "kernels/lora_expand.h"
#include "kernels/linear_tasks.h"
#include "kernels/rows.h"
#include "kernels/elementwise.h"
#include "kernels/kv.h"
#include "kernels/attention_task.h"
#include "kernels/attention.h"
#include "kernels/distribution.h"
#include "kernels/sample.h"
#include "kernels/best.h"
#include "kernels/refine.h"
#include "kernels/router.h"
#include "kernels/experts.h"
#include "kernels/lora.h"
#include "kernels/limits.h"
// clang-format on
}  // namespace

#define DEFINE_TABLE(isa)                                                                       \
    extern const Kernels kernels_##isa = {#isa,         NR,            BFloat16::READS == BF16, \
                                          matrix_bytes, pack_or_draft, lookup,                  \
                                          linear,       reduce,        add_norm,                \
                                          elementwise,  refine,        attention,               \
                                          sample,       best,          logprobs,                \
                                          read_memory,  do_arithmetic, experts,                 \
                                          lora};
#define EXPAND_AND_DEFINE(isa) DEFINE_TABLE(isa)
EXPAND_AND_DEFINE(ISA)
