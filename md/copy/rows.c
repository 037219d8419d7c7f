/* One thread's copy of a slice between host buffers: long rows, short rows and transpositions. */
#include "host.h"

#include <string.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

enum {
    SLICE = 64 << 10,
    STREAMING_FLOOR = 1024, /* a shorter row does not repay the fence */
    /* A transposed tile is at most this many bytes along the source and along the destination. */
    TILE_SRC = 512,
    TILE_DST = 256,
    LINE = 64,
};

typedef struct {
    uint64_t length;
    md_axis along, across; /* the innermost axis, and in a transposition the next */
    md_mover *move;        /* NULL if stores should stay in the cache */
} rows;

void md_slices_of(const md_pair *pair, md_grid *grid)
{
    md_grid_of(pair, md_transposed_axis(pair) ? 4 * SLICE : SLICE, TILE_SRC, grid);
}

static inline __attribute__((always_inline)) void copy_along(char *dst, const char *src,
                                                             md_axis axis, size_t length)
{
    for (uint64_t i = 0; i < axis.size; i++)
        memcpy(dst + (int64_t)i * axis.dst, src + (int64_t)i * axis.src, length);
}

static int copy_rows(uintptr_t dst, uintptr_t src, void *argument)
{
    const rows *work = argument;
    md_axis axis = work->along;
    /* With a constant length, memcpy becomes one load and one store. */
    switch (work->length) {
    case 1: copy_along((char *)dst, (const char *)src, axis, 1); break;
    case 2: copy_along((char *)dst, (const char *)src, axis, 2); break;
    case 4: copy_along((char *)dst, (const char *)src, axis, 4); break;
    case 8: copy_along((char *)dst, (const char *)src, axis, 8); break;
    case 16: copy_along((char *)dst, (const char *)src, axis, 16); break;
    case 32: copy_along((char *)dst, (const char *)src, axis, 32); break;
    default:
        if (!work->move || work->length < STREAMING_FLOOR)
            copy_along((char *)dst, (const char *)src, axis, work->length);
        else
            for (uint64_t i = 0; i < axis.size; i++)
                work->move((char *)dst + (int64_t)i * axis.dst,
                           (const char *)src + (int64_t)i * axis.src, work->length);
    }
    return 0;
}

typedef uint8_t vector __attribute__((vector_size(16)));

/* Interleaves the elements of the low or the high halves of two vectors. */
static inline __attribute__((always_inline)) vector interleave(vector a, vector b, int size,
                                                               int high)
{
#define PICK(i) (8 * high + i / size / 2 * size + i % size + i / size % 2 * 16)
#define PICKS                                                                                      \
    PICK(0), PICK(1), PICK(2), PICK(3), PICK(4), PICK(5), PICK(6), PICK(7), PICK(8), PICK(9),      \
        PICK(10), PICK(11), PICK(12), PICK(13), PICK(14), PICK(15)
#ifdef __clang__
    const uint8_t picks[] = {PICKS};
    vector mixed;
    for (int i = 0; i < 16; i++)
        mixed[i] = picks[i] < 16 ? a[picks[i]] : b[picks[i] - 16];
    return mixed;
#else
    return __builtin_shuffle(a, b, (vector){PICKS});
#endif
}

/* Transposes a square that is 16 bytes wide. Each round of interleaving moves one bit of an
 * element's row number into its column number. */
static inline __attribute__((always_inline)) void
transpose_square(char *dst, int64_t dst_pitch, const char *src, int64_t src_pitch, int size)
{
    const int count = 16 / size;
    vector lines[16], next[16];
#pragma GCC unroll 16
    for (int i = 0; i < count; i++)
        memcpy(&lines[i], src + i * src_pitch, sizeof *lines);
#pragma GCC unroll 4
    for (int round = 0; round < __builtin_ctz(count); round++) {
#pragma GCC unroll 8
        for (int i = 0; i < count / 2; i++) {
            next[2 * i] = interleave(lines[i], lines[i + count / 2], size, 0);
            next[2 * i + 1] = interleave(lines[i], lines[i + count / 2], size, 1);
        }
#pragma GCC unroll 16
        for (int i = 0; i < count; i++)
            lines[i] = next[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < count; i++)
        memcpy(dst + i * dst_pitch, &lines[i], sizeof *lines);
}

/* Writes a row of a tile, which is a multiple of 16 bytes. */
static inline void store_row(char *dst, const char *src, size_t length, bool streaming)
{
#ifdef __x86_64__
    if (streaming && !(((uintptr_t)dst | length) % LINE)) {
        for (size_t i = 0; i < length; i += 16)
            _mm_stream_si128((__m128i *)(dst + i), _mm_loadu_si128((const __m128i *)(src + i)));
        return;
    }
#endif
    (void)streaming;
    memcpy(dst, src, length);
}

/* The destination is contiguous `along`, and the source `across`. Large strides that are powers of
 * two fall into one set of the cache, so a tile is turned in a buffer, and each side's lines are
 * touched only once. */
static inline __attribute__((always_inline)) void transpose(char *dst, const char *src,
                                                            const rows *work, int size)
{
    enum { PITCH = TILE_DST + 16 };
    const uint64_t square = 16 / size, most_across = TILE_SRC / (size < 2 ? 2 : size);
    const md_axis along = work->along, across = work->across;
    const uint64_t width = along.size & -square, height = across.size & -square;
    char tile[TILE_SRC / 2 * PITCH];
    for (uint64_t top = 0; top < height; top += most_across)
        for (uint64_t left = 0; left < width; left += TILE_DST / size) {
            uint64_t tall = md_min(height - top, most_across),
                     wide = md_min(width - left, TILE_DST / size);
            for (uint64_t x = 0; x < wide; x += square) {
                const char *from = src + (int64_t)(left + x) * along.src + top * size;
                for (uint64_t y = 0; y < tall; y += square) {
                    /* The processor cannot foresee the jump to the source's next rows. */
                    for (uint64_t i = 0; !(y * size % LINE) && i < square; i++)
                        __builtin_prefetch(
                            (void *)((uintptr_t)from + (16 + i) * (uint64_t)along.src + y * size),
                            0, 2);
                    transpose_square(tile + y * PITCH + x * size, PITCH, from + y * size, along.src,
                                     size);
                }
            }
            for (uint64_t y = 0; y < tall; y++)
                store_row(dst + (int64_t)(top + y) * across.dst + left * size, tile + y * PITCH,
                          wide * size, work->move);
        }
    /* The edges that do not fill a square. */
    for (uint64_t y = width < along.size ? 0 : height; y < across.size; y++) {
        uint64_t first = y < height ? width : 0;
        copy_along(dst + (int64_t)y * across.dst + first * size,
                   src + y * size + (int64_t)first * along.src,
                   (md_axis){along.size - first, size, along.src}, size);
    }
}

static int transpose_plane(uintptr_t dst, uintptr_t src, void *argument)
{
    const rows *work = argument;
#define SIZE(n)                                                                                    \
    case n: transpose((char *)dst, (const char *)src, work, n); break;
    switch (work->length) {
        SIZE(1) SIZE(2) SIZE(4) SIZE(8)
    }
    return 0;
}

void md_copy_slice(md_pair *slice, bool streaming)
{
    md_pair_simplify(slice, true);
    md_axis *axes = slice->axes;
    rows work = {slice->length, {1, 0, 0}, {1, 0, 0}, streaming ? md_movers()[0] : NULL};
    if (slice->axis_count)
        work.along = axes[0];
    unsigned other = md_transposed_axis(slice);
    if (other && work.length <= 8 && !(8 % work.length) && (uint64_t)axes[0].dst == work.length &&
        (uint64_t)axes[other].src == work.length) {
        work.across = axes[other];
        axes[other] = axes[1];
        md_walk_rows(slice, 2, transpose_plane, &work);
#ifdef __x86_64__
        _mm_sfence();
#endif
    } else {
        md_walk_rows(slice, slice->axis_count > 0, copy_rows, &work);
    }
}
