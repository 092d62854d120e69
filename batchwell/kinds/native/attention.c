// Self-attention within each row of packed tokens.
// Each lane holds one query, so a row of any length needs no mask and no sum across lanes.

#include <math.h>
#include <stddef.h>

#include "vectors.h"

#define AT_ONCE 8

// found[i] is the sum over k of table[i * across + k * down] * vectors[k].
INLINE void combine(
    floats *found, int count, const float *table, size_t across, size_t down,
    const floats *vectors, int terms
) {
    for (int first = 0; first < count; first += AT_ONCE) {
        floats sums[AT_ONCE] = {0};
        const float *line[AT_ONCE];
        UNROLLED for (int i = 0; i < AT_ONCE; i++)
            line[i] = table + (first + i < count ? first + i : first) * across;
        for (int k = 0; k < terms; k++)
            UNROLLED for (int i = 0; i < AT_ONCE; i++) sums[i] += line[i][k * down] * vectors[k];
        UNROLLED for (int i = 0; i < AT_ONCE; i++) found[first + i] = sums[i];
    }
}

// One head of one row. `queries` and `attended` point at that head in the row's first token.
static void attend_head(
    const float *queries, const float *bias, float *attended, int length, size_t width, int size,
    size_t longest
) {
    // Copied together, as in `queries` they are so far apart that they would evict one another.
    float keys[length][size], values[length][size];
    for (int token = 0; token < length; token++)
        for (int d = 0; d < size; d++) {
            keys[token][d] = queries[(3 * token + 1) * width + d] / sqrtf(size);
            values[token][d] = queries[(3 * token + 2) * width + d];
        }
    floats query[size + AT_ONCE], scores[length + AT_ONCE], mixed[size + AT_ONCE];
    for (int first = 0; first < length; first += LANES) {
        int lanes = length - first < LANES ? length - first : LANES;
        for (int d = 0; d < size; d++) query[d] = all(0);
        for (int lane = 0; lane < lanes; lane++)
            for (int d = 0; d < size; d++) query[d][lane] = queries[3 * (first + lane) * width + d];
        combine(scores, length, keys[0], size, 1, query, size);
        for (int lane = 0; bias && lane < lanes; lane++)
            for (int key = 0; key < length; key++)
                scores[key][lane] += bias[(first + lane) * longest + key];
        floats most = scores[0], sum = {0};
        for (int key = 1; key < length; key++) most = larger(most, scores[key]);
        for (int key = 0; key < length; key++) sum += scores[key] = exponential(scores[key] - most);
        combine(mixed, size, values[0], 1, size, scores, length);
        for (int d = 0; d < size; d++) mixed[d] *= 1 / sum;
        for (int lane = 0; lane < lanes; lane++)
            for (int d = 0; d < size; d++) attended[(first + lane) * width + d] = mixed[d][lane];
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
