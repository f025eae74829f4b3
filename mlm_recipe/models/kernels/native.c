// What a layer does between its matrix products, for a CPU: each function reads and writes its tensors once.
// native.py builds this for the machine at hand, with BF16 defined for tensors of that type.
// Sums are in fp32, and in an order that does not depend on the number of threads.

#include <math.h>
#include <stdint.h>
#include <string.h>
#include <omp.h>

#if defined(__AVX512F__)
enum { LANES = 16, TILE = 8 };
#elif defined(__AVX2__)
enum { LANES = 8, TILE = 8 };
#else
enum { LANES = 4, TILE = 4 };
#endif
enum { NORM_BLOCK = 64 };  // as in native.py

typedef int64_t count;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
#define AT(pointer) (*(floats *)(pointer))
#define HELPER static inline __attribute__((always_inline))
#define BY_LANES(at, size) for (count at = 0; at < (size); at += LANES)
#define IN_PARALLEL _Pragma("omp parallel for num_threads(threads)")

#ifdef BF16
typedef uint16_t stored;
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
HELPER floats load(const stored *from) { return (floats)(__builtin_convertvector(*(halves *)from, bits) << 16); }
HELPER void store(stored *to, floats values) {  // to the nearest, and a tie to the even
    bits whole = (bits)values;
    *(halves *)to = __builtin_convertvector((whole + 0x7fff + (whole >> 16 & 1)) >> 16, halves);
}
#else
typedef float stored;
HELPER floats load(const stored *from) { return AT(from); }
HELPER void store(stored *to, floats values) { AT(to) = values; }
#endif

HELPER floats spread(float value) { return value - (floats){0}; }
HELPER floats where(ints is_so, floats so, floats other) { return (floats)((is_so & (ints)so) | (~is_so & (ints)other)); }
HELPER floats larger(floats one, floats other) { return where(one > other, one, other); }

HELPER float total(floats values) {
    for (int half = LANES / 2; half; half /= 2)
        for (int lane = 0; lane < half; lane++) values[lane] += values[lane + half];
    return values[0];
}

HELPER ints lane_numbers(void) {
    ints numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// For powers up to 0. It is 0 below -40, so that no product falls to the slow, subnormal numbers.
HELPER floats exponential(floats power) {
    floats shifted = power * 1.44269504f + 12582912.f;  // the last bits now hold the nearest power of two
    floats rest = power - (shifted - 12582912.f) * 0.693147181f, series = spread(1.f / 720);
    const float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    for (int n = 0; n < 6; n++) series = series * rest + terms[n];
    return where(power < -40.f, spread(0), series * (floats)(((bits)shifted + 127) << 23));
}

// Layer norm

HELPER void moments(const stored *row, count width, float epsilon, float *mean, float *scale) {
    floats sum = {0}, squares = {0};
    BY_LANES(at, width) sum += load(row + at);
    *mean = total(sum) / width;
    BY_LANES(at, width) squares += (load(row + at) - *mean) * (load(row + at) - *mean);
    *scale = 1 / sqrtf(total(squares) / width + epsilon);
}

void norm(const stored *in, const float *gain, const float *bias, stored *out, float *means, float *scales,
          count rows, count width, double epsilon, count threads) {
    IN_PARALLEL for (count row = 0; row < rows; row++) {
        float mean, scale;
        moments(in + row * width, width, epsilon, &mean, &scale);
        means[row] = mean, scales[row] = scale;
        BY_LANES(at, width) {
            floats normed = (load(in + row * width + at) - mean) * scale * AT(gain + at);
            if (bias) normed += AT(bias + at);
            store(out + row * width + at, normed);
        }
    }
}

// Each block of rows adds the gradients of the gain and of the bias to its own part of `sums`.
void norm_backward(const stored *in, const float *gain, const float *means, const float *scales,
                   const stored *grad, stored *out, float *sums, count rows, count width, count threads) {
    IN_PARALLEL for (count first = 0; first < rows; first += NORM_BLOCK) {
        float *own = sums + first / NORM_BLOCK * 2 * width;
        for (count row = first; row < first + NORM_BLOCK && row < rows; row++) {
            const float mean = means[row], scale = scales[row];
            floats sum = {0}, along = {0};
            BY_LANES(at, width) {
                floats unit = (load(in + row * width + at) - mean) * scale, slope = load(grad + row * width + at);
                AT(own + at) += slope * unit, AT(own + width + at) += slope;
                sum += slope * AT(gain + at), along += slope * AT(gain + at) * unit;
            }
            const float shift = total(sum) / width, stretch = total(along) / width;
            BY_LANES(at, width) {
                floats unit = (load(in + row * width + at) - mean) * scale, slope = load(grad + row * width + at);
                store(out + row * width + at, (slope * AT(gain + at) - shift - unit * stretch) * scale);
            }
        }
    }
}

// The gated GELU. A row holds its inputs, and then their gates.

// The normal distribution, to 1e-7 (Abramowitz and Stegun, 26.2.17).
HELPER floats normal_share(floats value, floats *density) {
    floats step = 1 / (1 + 0.2316419f * larger(value, -value)), series = spread(1.330274429f);
    const float terms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f, 0};
    for (int n = 0; n < 5; n++) series = series * step + terms[n];
    *density = 0.39894228f * exponential(-0.5f * value * value);
    return where(value > 0, 1 - *density * series, *density * series);
}

void gate(const stored *in, stored *out, count rows, count width, count threads) {
    IN_PARALLEL for (count row = 0; row < rows; row++) BY_LANES(at, width) {
        floats value = load(in + 2 * row * width + at), gate = load(in + (2 * row + 1) * width + at), density;
        store(out + row * width + at, value * normal_share(value, &density) * gate);
    }
}

void gate_backward(const stored *in, const stored *grad, stored *out, count rows, count width, count threads) {
    IN_PARALLEL for (count row = 0; row < rows; row++) BY_LANES(at, width) {
        floats value = load(in + 2 * row * width + at), gate = load(in + (2 * row + 1) * width + at), density;
        floats slope = load(grad + row * width + at), share = normal_share(value, &density);
        store(out + 2 * row * width + at, slope * gate * (share + value * density));
        store(out + (2 * row + 1) * width + at, slope * value * share);
    }
}

// Cross-entropy. The logits become the gradient of the summed loss.

void cross_entropy(stored *logits, const count *labels, float *losses, uint8_t *is_correct, count rows,
                   count width, count threads) {
    IN_PARALLEL for (count row = 0; row < rows; row++) {
        stored *own = logits + row * width;
        const int32_t label = labels[row];
        const float score = load(own + label / LANES * LANES)[label % LANES];
        floats rivals = spread(-INFINITY), sums = {0};
        BY_LANES(at, width) rivals = where(lane_numbers() + (int32_t)at == label, rivals, larger(rivals, load(own + at)));
        float rival = -INFINITY;
        for (int lane = 0; lane < LANES; lane++) rival = rivals[lane] > rival ? rivals[lane] : rival;
        const float peak = score > rival ? score : rival;
        BY_LANES(at, width) sums += exponential(load(own + at) - peak);
        const float sum = total(sums), share = 1 / sum;
        BY_LANES(at, width) {
            floats chance = exponential(load(own + at) - peak) * share;
            store(own + at, where(lane_numbers() + (int32_t)at == label, chance - 1, chance));
        }
        losses[row] = peak - score + logf(sum), is_correct[row] = score > rival;
    }
}

// Rotary attention. One head of one sequence stays in the cache, and is taken LANES queries at a time.
// Scores lie as (keys, queries), so a softmax needs no sum across lanes.

// out (rows, columns) = left (rows, inner) @ right (inner, columns), where `left` has any strides.
HELPER void product(float *out, const float *left, count down, count across, const float *right, count rows,
                    count inner, count columns, int adds) {
    for (count row = 0; row < rows; row += TILE) BY_LANES(column, columns) {
        floats sums[TILE];
        for (int n = 0; n < TILE; n++) sums[n] = adds ? AT(out + (row + n) * columns + column) : spread(0);
        for (count at = 0; at < inner; at++) {
            const floats line = AT(right + at * columns + column);
            for (int n = 0; n < TILE; n++) sums[n] += left[(row + n) * down + at * across] * line;
        }
        for (int n = 0; n < TILE; n++) AT(out + (row + n) * columns + column) = sums[n];
    }
}

HELPER void turn(floats *x, floats *y, floats cos, floats sin) {
    const floats before = *x;
    *x = before * cos - *y * sin, *y = *y * cos + before * sin;
}

// Copies tokens out of a tensor, turned by their angles if there are any. Tokens past `real` are zeros.
HELPER void unpack(float *to, const stored *from, count stride, count real, count tokens, count size,
                   const float *cos, const float *sin, float scale) {
    for (count token = 0; token < real; token++) BY_LANES(at, size / 2) {
        const count place = token * size + at;
        floats x = load(from + token * stride + at) * scale, y = load(from + token * stride + size / 2 + at) * scale;
        if (cos) turn(&x, &y, AT(cos + place), AT(sin + place));
        AT(to + place) = x, AT(to + place + size / 2) = y;
    }
    memset(to + real * size, 0, (tokens - real) * size * sizeof(float));
}

// The reverse, which turns them back.
HELPER void pack(stored *to, const float *from, count stride, count real, count size, const float *cos,
                 const float *sin, float scale) {
    for (count token = 0; token < real; token++) BY_LANES(at, size / 2) {
        const count place = token * size + at;
        floats x = AT(from + place) * scale, y = AT(from + place + size / 2) * scale;
        if (cos) turn(&x, &y, AT(cos + place), -AT(sin + place));
        store(to + token * stride + at, x), store(to + token * stride + size / 2 + at, y);
    }
}

HELPER void transpose(float *to, const float *from, count size) {
    for (count at = 0; at < size; at++)
        for (int lane = 0; lane < LANES; lane++) to[at * LANES + lane] = from[lane * size + at];
}

// Turns scores into weights. A query sees the keys of its own document that lie within reach.
HELPER void softmax(floats *scores, const count *documents, count length, count first, ints own, count start,
                    count keys, int32_t reach) {
    floats peak = spread(-1e30f), sum = spread(1e-30f);  // finite, for the lanes past the sequence's end
    for (count key = 0; key < keys; key++) {
        const ints distance = lane_numbers() + (int32_t)(first - start - key);
        const int32_t document = start + key < length ? documents[start + key] : -2;
        scores[key] = where((own == document) & (distance <= reach) & (distance >= -reach), scores[key], spread(-INFINITY));
        peak = larger(peak, scores[key]);
    }
    for (count key = 0; key < keys; key++) sum += scores[key] = exponential(scores[key] - peak);
    sum = 1 / sum;
    for (count key = 0; key < keys; key++) scores[key] *= sum;
}

// With no `grad`, `out` gets the mixed values. With the gradient of those, it gets the gradient of `joint`.
HELPER void attend(const stored *joint, const stored *grad, stored *out, const count *documents, const float *cos,
                   const float *sin, float *scratch, count length, count width, count size, count reach) {
    const count padded = (length + LANES - 1) / LANES * LANES, whole = padded * size;
    const float scale = 1 / sqrtf(size);
    float *keys = scratch, *values = keys + whole, *key_grads = values + whole, *value_grads = key_grads + whole;
    float *weights = value_grads + whole, *slopes = weights + padded * LANES, *queries = slopes + padded * LANES;
    float *turned = queries + LANES * size, *mixed = turned + LANES * size;
    unpack(keys, joint + width, 3 * width, length, padded, size, cos, sin, 1);
    unpack(values, joint + 2 * width, 3 * width, length, padded, size, NULL, NULL, 1);
    if (grad) memset(key_grads, 0, 2 * whole * sizeof(float));
    for (count first = 0; first < length; first += LANES) {
        const count real = length - first < LANES ? length - first : LANES;
        count start = first > reach ? first - reach : 0, end = first + real + reach < length ? first + real + reach : length;
        count least = documents[first], most = least;
        ints own;
        for (int lane = 0; lane < LANES; lane++) {
            own[lane] = lane < real ? documents[first + lane] : -1;
            if (lane < real) least = own[lane] < least ? own[lane] : least, most = own[lane] > most ? own[lane] : most;
        }
        while (documents[start] < least || documents[start] > most) start++;
        while (documents[end - 1] < least || documents[end - 1] > most) end--;
        start -= start % TILE;
        const count seen = (end - start + TILE - 1) / TILE * TILE, from = start * size;

        unpack(queries, joint + first * 3 * width, 3 * width, real, LANES, size, cos + first * size, sin + first * size, scale);
        transpose(turned, queries, size);
        product(weights, keys + from, size, 1, turned, seen, size, LANES, 0);
        softmax((floats *)weights, documents, length, first, own, start, seen, reach);
        if (!grad) {
            product(mixed, weights, 1, LANES, values + from, LANES, seen, size, 0);
            pack(out + first * width, mixed, width, real, size, NULL, NULL, 1);
            continue;
        }
        unpack(mixed, grad + first * width, width, real, LANES, size, NULL, NULL, 1);
        product(value_grads + from, weights, LANES, 1, mixed, seen, LANES, size, 1);
        transpose(turned, mixed, size);
        product(slopes, values + from, size, 1, turned, seen, size, LANES, 0);
        floats mean = {0};
        BY_LANES(at, seen * LANES) mean += AT(weights + at) * AT(slopes + at);
        BY_LANES(at, seen * LANES) AT(slopes + at) = AT(weights + at) * (AT(slopes + at) - mean);
        product(key_grads + from, slopes, LANES, 1, queries, seen, LANES, size, 1);
        product(mixed, slopes, 1, LANES, keys + from, LANES, seen, size, 0);
        pack(out + first * 3 * width, mixed, 3 * width, real, size, cos + first * size, sin + first * size, scale);
    }
    if (!grad) return;
    pack(out + width, key_grads, 3 * width, length, size, cos, sin, 1);
    pack(out + 2 * width, value_grads, 3 * width, length, size, NULL, NULL, 1);
}

// `joint` is (sequences, length, 3, heads, size). Each thread has `room` floats of `scratch`.
void attention(const stored *joint, const stored *grad, stored *out, const count *documents, const float *cos,
               const float *sin, float *scratch, count room, count sequences, count length, count heads,
               count size, count reach, count threads) {
    const count width = heads * size;
    IN_PARALLEL for (count task = 0; task < sequences * heads; task++) {
        const count token = task / heads * length, head = task % heads * size;
        const stored *own = joint + token * 3 * width + head, *slope = grad ? grad + token * width + head : NULL;
        stored *result = out + token * (grad ? 3 : 1) * width + head;
        float *spare = scratch + omp_get_thread_num() * room;
        if (size == 32)  // the usual size, whose strides the compiler then knows
            attend(own, slope, result, documents + token, cos, sin, spare, length, width, 32, reach);
        else
            attend(own, slope, result, documents + token, cos, sin, spare, length, width, size, reach);
    }
}
