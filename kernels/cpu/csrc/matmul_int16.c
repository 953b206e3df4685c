// The quantizer's large matmuls on CPUs that have only AVX2, where 16-bit integers are twice as fast as floats.
//
// Each vector gets a scale under which no dot product can overflow. The error is below bfloat16's at any usual width.
// Winograd's inner product, a b + c d = (a + d)(b + c) - a c - b d, trades half of the multiplies for additions.
#include "isa.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <stdatomic.h>

enum { PANEL = 16, TILE_ROWS = 4, CHUNK_PAIRS = 96, TASK_ROWS = 256, TASK_COLUMNS = 128 };
static const float MAX_LENGTH = 46000, MAX_ENTRY = 16000, LEAST_SQUARE = 1e-30f;

// matmul_int16.py declares the same structs.
struct operand {
    int64_t count, vector_stride, entry_stride;  // one of the strides is 1
    const float *values;
    int32_t *pairs;  // [panels, pairs of entries, PANEL]
    float *scales;   // [panels, PANEL]
    int32_t *own;    // the same shape: the sum of a c
};

struct product {
    struct operand rows, columns;
    int64_t depth;
    int64_t is_symmetric;  // `columns` is `rows`, and the panels on and below the diagonal are added to `out`
    float *out;            // [rows, columns]
};

struct job {
    const struct product *product;
    atomic_llong next_task;
};

struct sizes {
    __m256 squares, largest;
};

BEGIN_TARGET("avx2,fma")

INLINE int64_t parts(int64_t total, int64_t size) { return (total + size - 1) / size; }
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t num_pairs(int64_t depth) { return parts(depth, 8) * 4; }
INLINE __m256i load_pairs(const int32_t *from) { return _mm256_loadu_si256((const void *)from); }

INLINE __m256 load_some(const float *from, int64_t count) {
    if (count >= 8) return _mm256_loadu_ps(from);
    __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes));
}

INLINE void measure(struct sizes *sizes, __m256 values) {
    sizes->squares += values * values;
    sizes->largest = _mm256_max_ps(sizes->largest, values * values);
}

// NaN and infinity stay in the scale, and so reach the result.
INLINE float scale_for(float squares, float largest) {
    float by_length = sqrtf(squares + LEAST_SQUARE) / MAX_LENGTH, by_entry = sqrtf(largest) / MAX_ENTRY;
    return by_entry > by_length ? by_entry : by_length;
}

static void pack_vector(const float *from, int64_t depth, int32_t *pairs, float *scale) {
    struct sizes sizes = {0};
    for (int64_t k = 0; k < depth; k += 8) measure(&sizes, load_some(from + k, depth - k));
    float squares = 0, largest = 0;
    for (int lane = 0; lane < 8; lane++) {
        squares += sizes.squares[lane];
        largest = largest > sizes.largest[lane] ? largest : sizes.largest[lane];
    }
    const float inverse = 1 / (*scale = scale_for(squares, largest));
    for (int64_t k = 0; k < depth; k += 8) {
        __m256i whole = _mm256_cvtps_epi32(load_some(from + k, depth - k) * inverse);
        __v4si four = (__v4si)_mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
        for (int i = 0; i < 4; i++) pairs[(k / 2 + i) * PANEL] = four[i];
    }
}

// Up to eight vectors that lie side by side.
static void pack_across(const float *from, int count, int64_t stride, int64_t depth, int32_t *pairs, float *scales) {
    struct sizes sizes = {0};
    for (int64_t k = 0; k < depth; k++) measure(&sizes, load_some(from + k * stride, count));
    for (int lane = 0; lane < 8; lane++) scales[lane] = scale_for(sizes.squares[lane], sizes.largest[lane]);
    const __m256 inverses = 1 / _mm256_loadu_ps(scales);
    for (int64_t k = 0; k < 2 * num_pairs(depth); k += 2) {
        __m256i low = _mm256_cvtps_epi32(load_some(from + k * stride, k < depth ? count : 0) * inverses);
        __m256i high = _mm256_cvtps_epi32(load_some(from + (k + 1) * stride, k + 1 < depth ? count : 0) * inverses);
        _mm256_storeu_si256((void *)(pairs + k / 2 * PANEL), _mm256_blend_epi16(low, _mm256_slli_epi32(high, 16), 0xAA));
    }
}

static void pack_panel(const struct operand *operand, int64_t first, int64_t depth) {
    const int count = least(PANEL, operand->count - first);
    const float *from = operand->values + first * operand->vector_stride;
    int32_t *pairs = operand->pairs + first * num_pairs(depth);
    float *scales = operand->scales + first;
    if (operand->entry_stride == 1)
        for (int i = 0; i < count; i++) pack_vector(from + i * operand->vector_stride, depth, pairs + i, scales + i);
    else
        for (int i = 0; i < count; i += 8)
            pack_across(from + i, count - i, operand->entry_stride, depth, pairs + i, scales + i);
    for (int i = 0; i < PANEL; i += 8) {
        __m256i own = {0};
        for (int64_t k = i; k < num_pairs(depth) * PANEL; k += 2 * PANEL)
            own = _mm256_add_epi32(own, _mm256_madd_epi16(load_pairs(pairs + k), load_pairs(pairs + k + PANEL)));
        _mm256_storeu_si256((void *)(operand->own + first + i), own);
    }
}

static void pack_all(void *shared) {
    struct job *job = shared;
    const struct product *p = job->product;
    const int64_t tall = parts(p->rows.count, PANEL), wide = p->is_symmetric ? 0 : parts(p->columns.count, PANEL);
    for (int64_t task; (task = job->next_task++) < tall + wide;)
        pack_panel(task < tall ? &p->rows : &p->columns, (task < tall ? task : task - tall) * PANEL, p->depth);
}

// The sums may wrap around on the way. A panel's four tiles each fetch a quarter of the columns that come next.
static NOINLINE void add_tile(const int32_t *rows, const int32_t *columns, const int32_t *next, int64_t count,
                              __m256i sums[][2]) {
    __m256i tile[TILE_ROWS][2];
    UNROLLED for (int i = 0; i < 2 * TILE_ROWS; i++) tile[i / 2][i % 2] = sums[i / 2][i % 2];
    for (const int32_t *end = rows + count * PANEL; rows < end; rows += 2 * PANEL, columns += 2 * PANEL) {
        __builtin_prefetch(next += PANEL / 2);
        __m256i across[4];
        UNROLLED for (int i = 0; i < 4; i++) across[i] = load_pairs(columns + 8 * i);
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            __m256i a = _mm256_set1_epi32(rows[i]), c = _mm256_set1_epi32(rows[PANEL + i]), left, right;
            // Left to itself, GCC does all the products first, and runs out of registers.
            UNROLLED for (int half = 0; half < 2; half++)
                __asm__ volatile("vpaddw %3, %6, %1\n\tvpaddw %4, %5, %2\n\tvpmaddwd %1, %2, %1\n\tvpaddd %1, %0, %0"
                                 : "+x"(tile[i][half]), "=&x"(left), "=&x"(right)
                                 : "x"(a), "x"(c), "x"(across[half]), "x"(across[2 + half]));
        }
    }
    UNROLLED for (int i = 0; i < 2 * TILE_ROWS; i++) sums[i / 2][i % 2] = tile[i / 2][i % 2];
}

static void store_panel(const struct product *p, int64_t top, int64_t left, __m256i sums[PANEL][2]) {
    const int64_t height = least(PANEL, p->rows.count - top), width = least(PANEL, p->columns.count - left);
    for (int first = 0; first < width; first += 8) {
        const __v8su own = (__v8su)load_pairs(p->columns.own + left + first);
        const __m256 scales = _mm256_loadu_ps(p->columns.scales + left + first);
        for (int64_t row = top; row < top + height; row++) {
            float *out = p->out + row * p->columns.count + left + first;
            __v8su dots = (__v8su)sums[row - top][first / 8] - own - (uint32_t)p->rows.own[row];
            __m256 values = _mm256_cvtepi32_ps((__m256i)dots) * p->rows.scales[row] * scales;
            if (p->is_symmetric) values += load_some(out, width - first);
            if (width - first >= 8) _mm256_storeu_ps(out, values);
            else for (int i = 0; i < width - first; i++) out[i] = values[i];
        }
    }
}

// A chunk of the panel's rows stays in the first-level cache while the columns pass by.
static void multiply_panel(const struct product *p, int64_t top, int64_t left, int64_t right) {
    const int64_t count = num_pairs(p->depth);
    __m256i sums[TASK_COLUMNS][2] = {0};
    for (int64_t k = 0; k < count; k += CHUNK_PAIRS)
        for (int64_t j = left; j < right; j += PANEL) {
            const int32_t *rows = p->rows.pairs + top * count + k * PANEL, *columns = p->columns.pairs + k * PANEL;
            const int32_t *next = columns + (j + PANEL < right ? (j + PANEL) * count : left * count + CHUNK_PAIRS * PANEL);
            for (int i = 0; i < PANEL; i += TILE_ROWS)
                add_tile(rows + i, columns + j * count, next + i * CHUNK_PAIRS, least(CHUNK_PAIRS, count - k),
                         sums + j - left + i);
        }
    for (int64_t j = left; j < right; j += PANEL) store_panel(p, top, j, sums + j - left);
}

static void multiply_all(void *shared) {
    struct job *job = shared;
    const struct product *p = job->product;
    const int64_t bands = parts(p->rows.count, TASK_ROWS);
    for (int64_t task; (task = job->next_task++) < bands * parts(p->columns.count, TASK_COLUMNS);) {
        const int64_t first = task % bands * TASK_ROWS, left = task / bands * TASK_COLUMNS;
        for (int64_t top = first; top < least(p->rows.count, first + TASK_ROWS); top += PANEL)
            multiply_panel(p, top, left, least(p->is_symmetric ? top + 1 : p->columns.count, left + TASK_COLUMNS));
    }
}

END_TARGET

// OpenMP's GOMP_parallel. Threads of our own would compete with torch's, which spin between its ops.
typedef void parallel_function(void (*run)(void *), void *job, unsigned num_threads, unsigned flags);

__attribute__((visibility("default"))) void nybble_matmul_int16(const struct product *product,
                                                                parallel_function *parallel, unsigned num_threads) {
    parallel(pack_all, &(struct job){.product = product}, num_threads, 0);
    parallel(multiply_all, &(struct job){.product = product}, num_threads, 0);
}
#endif
