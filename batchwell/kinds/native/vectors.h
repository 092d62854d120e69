// Arithmetic on the processor's widest registers, with GCC's vector extensions.

#include <immintrin.h>
#include <stdint.h>

#ifdef __AVX512BW__
#define LANES 16
#define X86(name) _mm512_##name
typedef __m512i raw;
#else
#define LANES 8
#define X86(name) _mm256_##name
typedef __m256i raw;
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint8_t bytes __attribute__((vector_size(LANES), aligned(1)));

INLINE floats all(float value) { return X86(set1_ps)(value); }

// If either is NaN, it gives the second.
INLINE floats larger(floats first, floats second) { return X86(max_ps)(first, second); }

INLINE floats magnitude(floats x) { return (floats)((ints)x & INT32_MAX); }

// Magnitudes have the order of their bits, in which a NaN is the largest, so none is lost.
INLINE floats larger_magnitude(floats first, floats second) {
    return (floats)X86(max_epi32)((raw)magnitude(first), (raw)magnitude(second));
}

INLINE ints nearest(floats x) { return (ints)X86(cvtps_epi32)(x); }

INLINE floats as_floats(ints x) { return __builtin_convertvector(x, floats); }

INLINE ints lane_numbers(void) {
    ints numbers;
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// Each lane changes places with the one whose number differs in this bit.
INLINE floats swapped(floats x, int bit) { return __builtin_shuffle(x, lane_numbers() ^ bit); }

INLINE float total(floats x) {
    UNROLLED for (int bit = 1; bit < LANES; bit *= 2) x += swapped(x, bit);
    return x[0];
}

INLINE float largest_magnitude(floats x) {
    UNROLLED for (int bit = 1; bit < LANES; bit *= 2) x = larger_magnitude(x, swapped(x, bit));
    return x[0];
}

// Adds to each lane the products of its four unsigned codes and four signed weights.
INLINE ints add_products(ints sums, ints codes, ints weights) {
#if defined(__AVX512VNNI__)
#define MOST_WEIGHT 127
    return (ints)X86(dpbusd_epi32)((raw)sums, (raw)codes, (raw)weights);
#elif defined(__AVXVNNI__) && LANES == 8
#define MOST_WEIGHT 127
    return (ints)X86(dpbusd_avx_epi32)((raw)sums, (raw)codes, (raw)weights);
#else
#define MOST_WEIGHT 63  // A pair of products must fit in 16 bits.
    raw pairs = X86(maddubs_epi16)((raw)codes, (raw)weights);
    return sums + (ints)X86(madd_epi16)(pairs, X86(set1_epi16)(1));
#endif
}

// For x <= 0. It stops at e^-60, as products of anything smaller could be slow subnormal numbers.
INLINE floats exponential(floats x) {
    x = larger(all(-60), x);
    ints twos = nearest(x * 1.44269504f);
    floats rest = x - as_floats(twos) * 0.693147181f, series = all(1.0f / 720);
    static const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int term = 0; term < 6; term++) series = series * rest + taylor[term];
    return series * (floats)((twos + 127) << 23);
}

// With formula 7.1.26 of Abramowitz and Stegun for erfc, which errs by at most 1.5e-7.
INLINE floats gelu(floats x) {
    floats size = magnitude(x), t = 1 / (1 + 0.3275911f * 0.707106781f * size);
    floats series = all(1.061405429f);
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    UNROLLED for (int term = 0; term < 4; term++) series = series * t + terms[term];
    return larger(all(0), x) - 0.5f * size * t * series * exponential(-0.5f * x * x);
}
