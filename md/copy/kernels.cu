// The kernels that move rows between any memory that the GPU can address. launch.h finds the
// addresses. After a change to either file, run scripts/build-kernel.
#define MD_RUNS_KERNELS
#include "launch.h"

static_assert(sizeof(md_launch) <= 4096, "a launch's parameters may take 4 KiB");

constexpr unsigned WARP = MD_WARP, VECTOR = MD_VECTOR, EACH = MD_TILE / VECTOR / WARP;

MD_KERNEL_SIDE uint64_t md_load_unsigned(uint64_t address, int width)
{
    return width == 8   ? *(const uint64_t *)address
           : width == 4 ? *(const uint32_t *)address
           : width == 2 ? *(const uint16_t *)address
                        : *(const uint8_t *)address;
}

MD_KERNEL_SIDE void md_report_fault(uint64_t address) { *(volatile uint32_t *)address = 1; }

// A tile, as the bytes before its first aligned vector, the vectors, and the bytes after them.
struct Parts {
    unsigned head, vectors, tail_start, tail;

    __device__ Parts(uint64_t address, unsigned length)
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

// Long rows, and lists of ranges: each warp moves one tile at a time.
extern "C" __global__ __launch_bounds__(MD_MOST_THREADS) void md_copy_tiles(const md_launch launch)
{
    extern __shared__ uint4 scratches[];
    uint4 *scratch = scratches + threadIdx.x / WARP * (MD_SCRATCH / VECTOR);
    const unsigned lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
    const uint64_t first = (uint64_t)blockIdx.x * warps + threadIdx.x / WARP;
    md_list_cursor cursor = {};
    for (uint64_t number = first; number < launch.pieces; number += gridDim.x * warps) {
        const md_piece tile = md_piece_of(&launch, number, &cursor);
        const Parts read(tile.src, tile.length), written(tile.dst, tile.length);
        Share share;
        share.load((const char *)tile.src, read, lane);
        // Narrow accesses waste the link, so differing alignments meet in shared memory.
        if ((tile.dst ^ tile.src) % VECTOR) {
            __syncwarp();
            share.store((char *)scratch + tile.src % VECTOR, read, lane);
            __syncwarp();
            share.gather(scratch, tile.src % VECTOR, written, lane);
        }
        share.store((char *)tile.dst, written, lane);
        if (launch.paced)
            __threadfence();
    }
}

template <typename Unit> static __device__ void move(md_piece unit)
{
    *(Unit *)unit.dst = *(const Unit *)unit.src;
}

// Short rows: each thread moves one aligned unit of 1 to 16 bytes at a time.
extern "C" __global__ __launch_bounds__(MD_MOST_THREADS) void md_copy_units(const md_launch launch)
{
    for (uint64_t number = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x; number < launch.pieces;
         number += (uint64_t)gridDim.x * blockDim.x) {
        const md_piece unit = md_piece_of_blocks(&launch, number);
        switch (unit.length) {
        case 1: move<uint8_t>(unit); break;
        case 2: move<uint16_t>(unit); break;
        case 4: move<uint32_t>(unit); break;
        case 8: move<uint2>(unit); break;
        case 16: move<uint4>(unit); break;
        }
        if (launch.paced)
            __threadfence();
    }
}
