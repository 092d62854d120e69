// Self-attention within each row of packed tokens.
// Each lane holds one query, so a row of any length needs no mask and no sum across lanes.

#include <math.h>
#include <stddef.h>

#include "vectors.h"

#define AT_ONCE (LANES / 2)
#define QUERIES (2 * LANES)
#define BOTH UNROLLED for (int half = 0; half < 2; half++)

// A value for each of the queries taken together. With two vectors, each load serves twice.
typedef union {
    floats halves[2];
    float each[QUERIES];
} Column;

// found[i] is the sum over k of table[i * across + k * down] * columns[k].
INLINE void combine(
    Column *found, int count, const float *table, size_t across, size_t down,
    const Column *columns, int terms
) {
    for (int first = 0; first < count; first += AT_ONCE) {
        floats sums[AT_ONCE][2] = {0};
        const float *line[AT_ONCE];
        UNROLLED for (int i = 0; i < AT_ONCE; i++)
            line[i] = table + (first + i < count ? first + i : first) * across;
        for (int k = 0; k < terms; k++)
            UNROLLED for (int i = 0; i < AT_ONCE; i++)
                BOTH sums[i][half] += line[i][k * down] * columns[k].halves[half];
        UNROLLED for (int i = 0; i < AT_ONCE; i++)
            BOTH found[first + i].halves[half] = sums[i][half];
    }
}

// Replaces the scores by their exponentials, and returns what makes those sum to 1.
INLINE floats softmax(Column *scores, int length, int half) {
    floats most = scores[0].halves[half], sum = {0};
    for (int key = 1; key < length; key++) most = larger(most, scores[key].halves[half]);
    for (int key = 0; key < length; key++)
        sum += scores[key].halves[half] = exponential(scores[key].halves[half] - most);
    return 1 / sum;
}

// One head of one row. `queries` and `attended` point at that head in the row's first token.
static void attend_head(
    const float *queries, const float *bias, float *attended, int length, size_t width, int size,
    size_t longest
) {
    // Copied together, as in `queries` they are so far apart that they would evict one another.
    float keys[length][size], values[length][size], scale = 1 / sqrtf(size);
    for (int token = 0; token < length; token++)
        for (int d = 0; d < size; d++) {
            keys[token][d] = queries[(3 * token + 1) * width + d] * scale;
            values[token][d] = queries[(3 * token + 2) * width + d];
        }
    _Alignas(64) Column query[size], scores[length + AT_ONCE], mixed[size + AT_ONCE];
    for (int first = 0; first < length; first += QUERIES) {
        int count = length - first < QUERIES ? length - first : QUERIES;
        for (int d = 0; d < size; d++) BOTH query[d].halves[half] = all(0);
        for (int q = 0; q < count; q++)
            for (int d = 0; d < size; d++) query[d].each[q] = queries[3 * (first + q) * width + d];
        combine(scores, length, keys[0], size, 1, query, size);
        for (int q = 0; bias && q < count; q++)
            for (int key = 0; key < length; key++)
                scores[key].each[q] += bias[(first + q) * longest + key];
        Column shares;
        for (int half = 0; half * LANES < count; half++)
            shares.halves[half] = softmax(scores, length, half);
        combine(mixed, size, values[0], 1, size, scores, length);
        for (int q = 0; q < count; q++)
            for (int d = 0; d < size; d++)
                attended[(first + q) * width + d] = mixed[d].each[q] * shares.each[q];
    }
}

// `projected` is (tokens, 3, heads, size), and `bias` is NULL or (heads, longest, longest).
// It leaves out the rows of more than `most_tokens`.
void attend(
    const float *projected, const int32_t *offsets, const float *bias, float *attended, int rows,
    int heads, int size, int longest, int most_tokens, int threads
) {
    size_t width = heads * size;
#pragma omp parallel for collapse(2) schedule(static, 1) num_threads(threads)
    for (int row = 0; row < rows; row++)
        for (size_t head = 0; head < (size_t)heads; head++) {
            size_t start = offsets[row] * width;
            int length = offsets[row + 1] - offsets[row];
            if (!length || length > most_tokens) continue;
            attend_head(
                projected + 3 * start + head * size, bias ? bias + head * longest * longest : NULL,
                attended + start + head * size, length, width, size, longest
            );
        }
}
