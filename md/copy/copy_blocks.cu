// Moves scattered blocks between any memory that the GPU can address.
// After a change, run scripts/build-kernel to regenerate ucx_md/_copy/copy_blocks.ptx.

typedef unsigned long long u64;

// md/copy/context_state.c launches it with these.
constexpr unsigned TILE = 4096, WARP = 32, WARPS = 8;
constexpr unsigned VECTOR = sizeof(uint4), EACH = TILE / VECTOR / WARP;

// A tile, as the bytes before its first aligned vector, the vectors, and the bytes after them.
struct Parts {
    unsigned head, vectors, tail_start, tail;

    __device__ Parts(u64 address, unsigned length)
        : head(min(length, (unsigned)(-address % VECTOR))), vectors((length - head) / VECTOR),
          tail_start(head + vectors * VECTOR), tail(length - tail_start)
    {
    }
};

// One warp's share of a tile. All loads are issued before any store, to hide the link's latency.
struct Share {
    uint4 vectors[EACH];
    char head, tail;

    __device__ void load(const char *from, Parts parts, unsigned lane)
    {
#pragma unroll
        for (unsigned i = 0; i < EACH; i++)
            if (lane + i * WARP < parts.vectors)
                vectors[i] = __ldcs((const uint4 *)(from + parts.head) + lane + i * WARP);
        if (lane < parts.head)
            head = from[lane];
        if (lane < parts.tail)
            tail = from[parts.tail_start + lane];
    }

    // The same from shared memory, where the vectors need not be aligned.
    __device__ void gather(const uint4 *scratch, unsigned offset, Parts parts, unsigned lane)
    {
        const char *from = (const char *)scratch + offset;
        const unsigned *words = (const unsigned *)scratch + (offset + parts.head) / 4;
        const unsigned shift = (offset + parts.head) % 4 * 8;
#pragma unroll
        for (unsigned i = 0; i < EACH; i++)
            if (lane + i * WARP < parts.vectors) {
                const unsigned *w = words + (lane + i * WARP) * 4;
                vectors[i] = {
                    __funnelshift_r(w[0], w[1], shift), __funnelshift_r(w[1], w[2], shift),
                    __funnelshift_r(w[2], w[3], shift), __funnelshift_r(w[3], w[4], shift)};
            }
        if (lane < parts.head)
            head = from[lane];
        if (lane < parts.tail)
            tail = from[parts.tail_start + lane];
    }

    __device__ void store(char *to, Parts parts, unsigned lane) const
    {
#pragma unroll
        for (unsigned i = 0; i < EACH; i++)
            if (lane + i * WARP < parts.vectors)
                ((uint4 *)(to + parts.head))[lane + i * WARP] = vectors[i];
        if (lane < parts.head)
            to[lane] = head;
        if (lane < parts.tail)
            to[parts.tail_start + lane] = tail;
    }
};

// Each item is a destination and a source.
extern "C" __global__ __launch_bounds__(WARPS *WARP) void md_copy_blocks(const ulonglong2 *items,
                                                                         u64 count, u64 bytes)
{
    __shared__ uint4 scratches[WARPS][TILE / VECTOR + 2];
    uint4 *scratch = scratches[threadIdx.x / WARP];
    const u64 tiles = (bytes + TILE - 1) / TILE;
    const unsigned lane = threadIdx.x % WARP;
    for (u64 tile = (u64)blockIdx.x * WARPS + threadIdx.x / WARP; tile < count * tiles;
         tile += (u64)gridDim.x * WARPS) {
        const ulonglong2 item = items[tile / tiles];
        const u64 offset = tile % tiles * TILE, dst = item.x + offset, src = item.y + offset;
        const unsigned length = min(bytes - offset, (u64)TILE);
        const Parts read(src, length), written(dst, length);
        Share share;
        share.load((const char *)src, read, lane);
        // Narrow accesses waste the link, so differing alignments meet in shared memory.
        if ((dst ^ src) % VECTOR) {
            __syncwarp();
            share.store((char *)scratch + src % VECTOR, read, lane);
            __syncwarp();
            share.gather(scratch, src % VECTOR, written, lane);
        }
        share.store((char *)dst, written, lane);
    }
}
