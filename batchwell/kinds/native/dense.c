// A dense layer at 32 or 8 bits, with the steps before and after its multiply.
// Every token is computed in the same order, so its result never depends on the others.

#include <math.h>
#include <stddef.h>

#include "vectors.h"

// A tile's sums fill most of the registers: so many tokens, by so many vectors of outputs.
#define TILE_TOKENS 6
#define TILE_VECTORS (LANES / 4)
#define PANEL (TILE_VECTORS * LANES)
// So many tokens stay in the cache while the weights pass through it.
#define STRIP (16 * TILE_TOKENS)

const int panel = PANEL, most_weight = MOST_WEIGHT;

// `_Layer` in layers.py has the same fields.
typedef struct {
    int inputs, outputs, has_gelu;
    // (outputs / PANEL, words, PANEL). A word is one float, or four 8-bit weights.
    const ints *weight;
    const floats *bias;
    // At 8 bits only, as in `Rounded`. `zeros` takes the codes' offset of 128 out of the sums.
    int group;
    const floats *gain, *shift, *scales;
    const ints *zeros;
    // Only if a layer norm follows.
    float epsilon;
    const floats *norm_weight, *norm_bias;
} Layer;

// Returns the token's step. The Hadamard transform is made of butterflies.
static float encode(const Layer *layer, const floats *token, bytes *codes) {
    int count = layer->inputs / LANES;
    floats even[count], most = all(1e-12f);
    for (int at = 0; at < count; at++) {
        floats x = token[at] * layer->gain[at] + layer->shift[at];
        UNROLLED for (int bit = 1; bit < LANES; bit *= 2) {
            floats signs = as_floats(((lane_numbers() & bit) != 0) | 1);
            x = x * signs + swapped(x, bit);
        }
        even[at] = x;
    }
    for (int gap = 1; gap * LANES < layer->group; gap *= 2)
        for (int pair = 0; pair < count / 2; pair++) {
            int at = pair + (pair & -gap);
            floats first = even[at], second = even[at + gap];
            even[at] = first + second, even[at + gap] = first - second;
        }
    for (int at = 0; at < count; at++) most = larger_magnitude(most, even[at]);
    float step = largest_magnitude(most) / 127, inverse = 1 / step;
    for (int at = 0; at < count; at++)
        codes[at] = __builtin_convertvector(nearest(even[at] * inverse) + 128, bytes);
    return step;
}

static void normalize(const Layer *layer, floats *token) {
    int count = layer->outputs / LANES;
    floats sum = {0}, squares = {0};
    for (int at = 0; at < count; at++) sum += token[at];
    float mean = total(sum) / layer->outputs;
    for (int at = 0; at < count; at++) squares += (token[at] - mean) * (token[at] - mean);
    float gain = 1 / sqrtf(total(squares) / layer->outputs + layer->epsilon);
    for (int at = 0; at < count; at++)
        token[at] = (token[at] - mean) * gain * layer->norm_weight[at] + layer->norm_bias[at];
}

// Multiplies up to TILE_TOKENS rows by one panel, and meanwhile asks the cache for `ahead`.
INLINE void tile(
    int is_rounded, const int32_t *rows, int count, int words, const ints *weight,
    const char *ahead, ints found[TILE_TOKENS][TILE_VECTORS]
) {
    ints sums[TILE_TOKENS][TILE_VECTORS] = {0};
    const int32_t *row[TILE_TOKENS];
    UNROLLED for (int t = 0; t < TILE_TOKENS; t++) row[t] = rows + (t < count ? t : 0) * words;
    for (int word = 0; word < words; word++, weight += TILE_VECTORS, ahead += LANES * 4) {
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int t = 0; t < TILE_TOKENS; t++) {
            ints x = (ints)X86(set1_epi32)(row[t][word]);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                sums[t][v] = is_rounded
                    ? add_products(sums[t][v], x, weight[v])
                    : (ints)((floats)sums[t][v] + (floats)x * (floats)weight[v]);
        }
    }
    UNROLLED for (int t = 0; t < TILE_TOKENS; t++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) found[t][v] = sums[t][v];
}

// One panel of outputs for the tokens from `first` to `end`. `steps` is NULL at 32 bits.
static void multiply(
    const Layer *layer, const int32_t *rows, const float *steps, const floats *residual,
    floats *outputs, size_t first, size_t end, int column
) {
    int words = layer->inputs / (steps ? 4 : 1);
    const ints *weight = layer->weight + (size_t)column * words;
    for (size_t start = first; start < end; start += TILE_TOKENS) {
        int count = end - start < TILE_TOKENS ? end - start : TILE_TOKENS;
        int share = (start - first) / TILE_TOKENS % TILE_VECTORS;  // Of the next panel.
        const char *ahead = (const char *)(weight + (TILE_VECTORS + share) * words);
        ints sums[TILE_TOKENS][TILE_VECTORS];
        if (steps) tile(1, rows + start * words, count, words, weight, ahead, sums);
        else tile(0, rows + start * words, count, words, weight, ahead, sums);
        for (int t = 0; t < count; t++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                size_t own = column + v, at = (start + t) * (layer->outputs / LANES) + own;
                floats x = (floats)sums[t][v];
                if (steps)
                    x = as_floats(sums[t][v] - layer->zeros[own]) * layer->scales[own]
                        * steps[start + t];
                x += layer->bias[own];
                if (layer->has_gelu) x = gelu(x);
                if (residual) x += residual[at];
                outputs[at] = x;
            }
    }
}

// `codes` and `steps` are space to work in, at 8 bits. A `residual` is added before the norm.
void dense(
    const Layer *layer, const floats *tokens, const floats *residual, floats *outputs,
    bytes *codes, float *steps, int count, int threads
) {
    const int32_t *rows = steps ? (const int32_t *)codes : (const int32_t *)tokens;
    size_t width = layer->inputs / LANES, end = count;
#pragma omp parallel num_threads(threads)
    {
        if (steps)
#pragma omp for
            for (size_t t = 0; t < end; t++)
                steps[t] = encode(layer, tokens + t * width, codes + t * width);
#pragma omp for collapse(2)
        for (size_t first = 0; first < end; first += STRIP)
            for (int column = 0; column < layer->outputs / LANES; column += TILE_VECTORS) {
                size_t last = first + STRIP < end ? first + STRIP : end;
                multiply(layer, rows, steps, residual, outputs, first, last, column);
            }
        if (layer->norm_weight)
#pragma omp for nowait
            for (size_t t = 0; t < end; t++)
                normalize(layer, outputs + t * (layer->outputs / LANES));
    }
}
