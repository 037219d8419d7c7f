/* Copy functions with streaming stores, for large copies whose destination the CPU will not read
 * next. Ordinary stores would first fetch each line, and spend a third of the memory traffic on
 * it. */
#include "host.h"

#include <string.h>

static void portable(void *dst, const void *src, size_t length) { memcpy(dst, src, length); }

#ifdef __x86_64__
#include <immintrin.h>

enum { LINE = 64, STEP = 4 * LINE };

#define STREAMING(name, feature, vector, load, store)                                              \
    __attribute__((target(feature))) static void name(void *dst, const void *src, size_t length)   \
    {                                                                                              \
        size_t done = -(uintptr_t)dst % LINE < length ? -(uintptr_t)dst % LINE : length;           \
        memcpy(dst, src, done);                                                                    \
        for (; length - done >= STEP; done += STEP) {                                              \
            _Pragma("GCC unroll 16") for (size_t i = 0; i < STEP; i += sizeof(vector))             \
                store((vector *)((char *)dst + done + i),                                          \
                      load((const vector *)((const char *)src + done + i)));                       \
        }                                                                                          \
        memcpy((char *)dst + done, (const char *)src + done, length - done);                       \
        _mm_sfence();                                                                              \
    }

STREAMING(with_avx512, "avx512f", __m512i, _mm512_loadu_si512, _mm512_stream_si512)
STREAMING(with_avx, "avx", __m256i, _mm256_loadu_si256, _mm256_stream_si256)
STREAMING(with_sse2, "sse2", __m128i, _mm_loadu_si128, _mm_stream_si128)

#endif

md_mover *const *md_movers(void)
{
#ifdef __x86_64__
    static md_mover *const all[] = {with_avx512, with_avx, with_sse2, portable, NULL};
    return all + (__builtin_cpu_supports("avx512f") ? 0 : __builtin_cpu_supports("avx") ? 1 : 2);
#else
    static md_mover *const all[] = {portable, NULL};
    return all;
#endif
}
