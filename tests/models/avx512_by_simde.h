/* AVX-512's intrinsics for run_paths.sh, on a CPU that lacks them: SIMDe's, and those that its 0.7.4 does not have. */
#include <immintrin.h>
#define SIMDE_X86_AVX512F_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512BW_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define __m512i simde__m512i
#define EMULATED(type, count, value, ...) \
    ({ \
        __VA_ARGS__; \
        union { type each[count]; __m512i all; } out_; \
        for (int n_ = 0; n_ < count; n_++) out_.each[n_] = (value); \
        out_.all; \
    })
#define SPLIT(name, type, vector) \
    union { __typeof__(vector) all; type each[sizeof(vector) / sizeof(type)]; } name = {vector}

#undef _mm512_bslli_epi128
#undef _mm512_bsrli_epi128
#undef _mm512_alignr_epi64
#undef _mm512_mask_cmpgt_epi8_mask
#undef _mm512_cvtepu8_epi16
#undef _mm512_cvtepu16_epi32
#define _mm512_bslli_epi128(x, by) EMULATED(uint8_t, 64, n_ % 16 < by ? 0 : a_.each[n_ - by], SPLIT(a_, uint8_t, x))
#define _mm512_bsrli_epi128(x, by) \
    EMULATED(uint8_t, 64, n_ % 16 + by > 15 ? 0 : a_.each[n_ + by], SPLIT(a_, uint8_t, x))
#define _mm512_alignr_epi64(high, low, by) \
    EMULATED(int64_t, 8, n_ + by < 8 ? b_.each[n_ + by] : a_.each[n_ + by - 8], SPLIT(a_, int64_t, high); \
             SPLIT(b_, int64_t, low))
#define _mm512_mask_cmpgt_epi8_mask(mask, a, b) ((mask) & _mm512_cmpgt_epi8_mask(a, b))
#define _mm512_cvtepu8_epi16(x) EMULATED(uint16_t, 32, a_.each[n_], SPLIT(a_, uint8_t, x))
#define _mm512_cvtepu16_epi32(x) EMULATED(int32_t, 16, a_.each[n_], SPLIT(a_, uint16_t, x))
