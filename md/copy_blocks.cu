// Moves scattered blocks between any memory that the GPU can address.
// After a change, run scripts/build-kernel to regenerate ucx_md/copy_blocks.ptx.

typedef unsigned long long u64;

struct Item {
    u64 dst, src;
};

constexpr unsigned TILE = 4096, WARP = 32;

// All of a tile's loads are issued before its first store, to hide the link's latency.
__device__ static void move_vectors(uint4 *dst, const uint4 *src, unsigned count, unsigned lane)
{
    constexpr unsigned EACH = TILE / sizeof(uint4) / WARP;
    uint4 values[EACH];
#pragma unroll
    for (unsigned i = 0; i < EACH; i++)
        if (lane + i * WARP < count)
            values[i] = __ldcs(src + lane + i * WARP);
#pragma unroll
    for (unsigned i = 0; i < EACH; i++)
        if (lane + i * WARP < count)
            __stcs(dst + lane + i * WARP, values[i]);
}

// Builds each word from the two aligned ones that hold it. Both must lie within the block.
__device__ static void move_words(unsigned *dst, u64 src, unsigned count, unsigned lane)
{
    const unsigned *words = (const unsigned *)(src & ~3ull);
    unsigned shift = src % 4 * 8;
#pragma unroll 4
    for (unsigned i = lane; i < count; i += WARP)
        dst[i] = __funnelshift_r(words[i], shift ? words[i + 1] : 0, shift);
}

__device__ static void move_bytes(u64 dst, u64 src, unsigned from, unsigned to, unsigned lane)
{
    for (unsigned i = from + lane; i < to; i += WARP)
        ((char *)dst)[i] = ((const char *)src)[i];
}

extern "C" __global__ void md_copy_blocks(const Item *items, u64 count, u64 bytes)
{
    const u64 tiles = (bytes + TILE - 1) / TILE, warps = (u64)gridDim.x * blockDim.x / WARP;
    const unsigned lane = threadIdx.x % WARP;
    for (u64 tile = ((u64)blockIdx.x * blockDim.x + threadIdx.x) / WARP; tile < count * tiles;
         tile += warps) {
        const ulonglong2 item = *(const ulonglong2 *)(items + tile / tiles);
        const u64 offset = tile % tiles * TILE, dst = item.x + offset, src = item.y + offset;
        const unsigned length = min(bytes - offset, (u64)TILE);
        unsigned head, body;
        if ((dst ^ src) % 16 == 0) {
            head = min(length, (unsigned)(-dst % 16));
            body = (length - head) & ~15u;
            move_vectors((uint4 *)(dst + head), (const uint4 *)(src + head), body / 16, lane);
        } else {
            head = min(length, (unsigned)(-dst % 4) + 4);
            body = length - head < 4 ? 0 : (length - head - 4) & ~3u;
            move_words((unsigned *)(dst + head), src + head, body / 4, lane);
        }
        move_bytes(dst, src, 0, head, lane);
        move_bytes(dst, src, head + body, length, lane);
    }
}
