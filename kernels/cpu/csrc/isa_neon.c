// NEON with dot products: Cortex-A55 and A76, Apple's M1 and later.
#include "isa.h"

#ifdef __aarch64__
#include <arm_neon.h>

#ifndef __ARM_FEATURE_DOTPROD
#ifdef __clang__
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#define SWITCHED_TARGET
#endif

enum { LANES = 4, TILE_ROWS = 6, DOT_VECTORS = 2, DOT_TOKENS = 2 };
enum { BYTE_CODES_LOWERED_BY = 128, BYTE_CODES_LIMIT_PAIRS = false };
#include "vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
// NEON's own minimum and maximum give NaN or the number, whichever side it is on.
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats smaller(floats a, floats b) { return choose(a < b, a, b); }
INLINE ints larger_ints(ints a, ints b) { return vmaxq_s32(a, b); }
INLINE float sum_of_lanes(floats v) { return vaddvq_f32(v); }
INLINE float largest_lane(floats v) { return vmaxvq_f32(v); }
INLINE uint32_t sum_of_word_lanes(words v) { return vaddvq_u32(v); }
INLINE int32_t largest_int_lane(ints v) { return vmaxvq_s32(v); }

INLINE words in_register(words v) { return v; }

INLINE uint8x8_t load_four_bytes(const void *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (uint8x8_t)vdup_n_u32(bytes);
}

INLINE int16x4_t load_signed(const void *from) { return vget_low_s16(vmovl_s8((int8x8_t)load_four_bytes(from))); }
INLINE ints load_uint8(const void *from) { return (ints)vmovl_u16(vget_low_u16(vmovl_u8(load_four_bytes(from)))); }
INLINE ints load_int8(const void *from) { return vmovl_s16(load_signed(from)); }
INLINE words load_uint16(const void *from) { return vmovl_u16((uint16x4_t)vld1_u8(from)); }
INLINE floats load_float16(const void *from) { return vcvt_f32_f16((float16x4_t)vld1_u8(from)); }
INLINE floats load_fp8(const void *from) { return vcvt_f32_f16((float16x4_t)(load_signed(from) << 7 & ~0x4000)); }
INLINE void store_float16(void *to, floats v) { vst1_u8(to, (uint8x8_t)vcvt_f16_f32(v)); }

INLINE void store_low_bytes(void *to, words v) {
    uint8x8_t bytes = vqtbl1_u8((uint8x16_t)v, (uint8x8_t){0, 4, 8, 12});
    memcpy(to, &bytes, LANES);
}

// Four registers hold the codebook's 64 bytes, and one instruction picks any of them.
struct lookup {
    uint8x16x4_t bytes;
};

INLINE lookup load_lookup(const float *codebook) {
    lookup result;
    UNROLLED for (int i = 0; i < 4; i++) result.bytes.val[i] = (uint8x16_t)load(codebook + LANES * i);
    return result;
}

INLINE void look_up(const lookup *codebook, words quad, floats columns[4]) {
    const uint8x16_t first_of_lane = (uint8x16_t)(lane_numbers() * 0x04040404u), offsets = (uint8x16_t)quad << 2;
    UNROLLED for (int i = 0; i < 4; i++) {
        words places = (words)vqtbl1q_u8(offsets, first_of_lane + vdupq_n_u8(i)) | 0x03020100;
        columns[i] = (floats)vqtbl4q_u8(codebook->bytes, (uint8x16_t)places);
    }
}

INLINE words look_up_bytes(words codebook, words quad) {
    return (words)vqtbl1q_u8((uint8x16_t)codebook, (uint8x16_t)quad);
}

INLINE words look_up_wide(const uint8_t *table, words quad, const words *planes, const int bit, const int num_planes) {
    uint8x16_t indices = (uint8x16_t)with_planes(quad, planes, bit, num_planes);
    if (num_planes == 0) return (words)vqtbl1q_u8(vld1q_u8(table), indices);
    return (words)(num_planes == 1 ? vqtbl2q_u8(vld1q_u8_x2(table), indices) : vqtbl4q_u8(vld1q_u8_x4(table), indices));
}

INLINE words high_products(words v, uint32_t by) {
    return vuzp2q_u32((words)vmull_n_u32(vget_low_u32(v), by), (words)vmull_high_n_u32(v, by));
}

INLINE words dot_add(words sum, words quad, words inputs, const int bits) {
    return (words)vdotq_s32((ints)sum, (int8x16_t)(bits == 8 ? quad ^ 0x80808080 : quad), (int8x16_t)inputs);
}

INLINE words dot_start(words quad, words inputs, const int bits) { return dot_add((words){0}, quad, inputs, bits); }

INLINE floats dot_finish(words sum, const struct multiplier *by, floats scales, floats total, const int bits) {
    (void)bits;
    return multiply_add(to_floats((ints)sum), scales * by->as_float, total);
}

#include "ops.h"

#ifdef SWITCHED_TARGET
END_TARGET
#endif

const struct isa isa_neon = ALL_OPS;
#endif
