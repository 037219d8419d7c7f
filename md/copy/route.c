/* Finding out where each pair's memory is, and choosing its path. */
#include "engine.h"

#include <stdlib.h>

enum {
    PIPELINE_FLOOR = 1 << 20,       /* below this the driver's own staging is as quick */
    MOST_ASIDE = MD_SLOT_BYTES / 2, /* of the pageable sources that a queued copy reads at once */
};

static const md_answer *look_up(md_answer *last, uintptr_t address)
{
    if (address != last->asked && (address < last->found.start || address >= last->found.end)) {
        md_cuda_pointer(last->asked = address, &last->found);
        last->mapped = last->found.mapped_at == address;
    }
    return last;
}

void md_locate(md_pair *pair, bool dst, md_answer *last)
{
    md_side *side = dst ? &pair->dst : &pair->src;
    uintptr_t start, end;
    md_side_range(pair, dst, &start, &end);
    const md_pointer *found = &look_up(last, start)->found;
    side->located = side->known = side->mapped = true;
    side->undivided = end <= found->end;
    side->id = found->id;
    side->device = found->on_device && !found->managed ? found->device : -1;
    side->context = side->device < 0 ? 0 : found->context;
    for (; start < end && side->known; start = found->end) {
        side->mapped &= look_up(last, start)->mapped;
        side->known = found->known && !(found->read_only && dst);
        side->mapped &= side->known && (side->device < 0 || side->device == found->device);
    }
}

static bool kernel_reaches(const md_copier *self, const md_side *side)
{
    return side->mapped && (side->device < 0 || side->device == self->scope.device) &&
           (!side->context || side->context == (uintptr_t)self->scope.context);
}

/* Whether a pair is one row that would be a poor use of a call to the copy engines. */
static bool is_short(const md_pair *pair)
{
    return md_is_flat(pair) &&
           (pair->length < MD_ENGINE_RUN || !(pair->dst.host || pair->src.host));
}

void md_route_on_gpu(const md_copier *self, md_pair *pairs, uint64_t count)
{
    md_copy_request *request = self->request;
    bool indexed_on_gpu = request->gpu_dst.kind || request->gpu_src.kind;
    uint64_t short_ones = 0;
    for (uint64_t i = 0; i < count; i++)
        short_ones += !pairs[i].path && is_short(&pairs[i]);
    /* The calls for many layers add up, even where each layer alone would take few. */
    const md_pair *judged = NULL;
    bool suits = false, loaded = false;
    for (md_pair *pair = pairs; pair < pairs + count; pair++) {
        if (pair->path)
            continue;
        if (md_is_flat(pair))
            suits = short_ones <= MD_FEW || !is_short(pair);
        else if (!judged || judged != pair - 1 || !md_same_grid(judged, pair) ||
                 judged->dst.undivided != pair->dst.undivided ||
                 judged->src.undivided != pair->src.undivided)
            suits =
                md_suits_engines(pair) && (count <= MD_FEW || md_pair_bytes(pair) >= MD_ENGINE_RUN);
        judged = md_is_flat(pair) ? NULL : pair;
        bool kernel = (indexed_on_gpu || !suits) && kernel_reaches(self, &pair->dst) &&
                      kernel_reaches(self, &pair->src) &&
                      (loaded || (loaded = md_kernels_available(request->state)));
        pair->path = kernel ? MD_KERNEL : MD_DIRECT;
    }
}

static md_pair *append(md_copy_request *request, uint64_t *room, const md_pair *pair)
{
    if (request->routed_count == *room) {
        md_pair *larger = realloc(request->routed, (*room *= 2) * sizeof *larger);
        if (!larger)
            return NULL;
        request->routed = larger;
    }
    request->routed[request->routed_count] = *pair;
    return &request->routed[request->routed_count++];
}

/* Appends a pair that involves a GPU. The driver refuses a copy that starts in a pin and runs past
 * its end, so one row is cut at the edges of its pins. */
static int append_located(md_copy_request *request, uint64_t *room, md_pair rest, md_answer last[2])
{
    bool download = rest.dst.host;
    for (md_pair *pair; rest.length;) {
        if (!(pair = append(request, room, &rest)))
            return MD_NO_MEMORY;
        const md_side *host = md_side_of(pair, download);
        if (md_is_flat(pair) && host->host && !host->located && !request->gpu_dst.kind &&
            !request->gpu_src.kind) {
            uintptr_t start = md_block_address(host, 0);
            const md_pointer *pin = &look_up(&last[download], start)->found;
            pair->length = pin->known ? md_min(pin->end - start, rest.length) : rest.length;
        }
        for (int dst = 0; dst < 2; dst++)
            if (!md_side_of(pair, dst)->located)
                md_locate(pair, dst, &last[dst]);
        rest.dst.base += pair->length;
        rest.src.base += pair->length;
        rest.length -= pair->length;
    }
    return 0;
}

static bool is_pageable(const md_side *side) { return side->host && !side->known; }

/* Whether a pageable source has a pinned part, which an earlier queued copy may still write. */
static bool is_partly_pinned(const md_copy_request *request, const md_pair *pair)
{
    uintptr_t start, end;
    md_side_range(pair, false, &start, &end);
    return pair->src.id || request->has_pin(start, end);
}

/* Chooses the paths of pageable memory. */
static void route_pageable(md_copier *self)
{
    md_copy_request *request = self->request;
    md_pair *pairs = request->routed, *end = pairs + request->routed_count;
    uint64_t short_ones = 0, sources = 0;
    bool at_once = request->queued && !request->captured;
    for (md_pair *pair = pairs; pair < end; pair++) {
        at_once &= !is_pageable(&pair->dst);
        sources += is_pageable(&pair->src) ? md_pair_bytes(pair) + 64 : 0;
        short_ones += !pair->path && (is_pageable(&pair->dst) || is_pageable(&pair->src));
    }
    at_once &= sources <= MOST_ASIDE && !request->reads_written;
    for (md_pair *pair = pairs; at_once && sources && pair < end; pair++)
        at_once = !is_pageable(&pair->src) || !is_partly_pinned(request, pair);
    self->pinned_on_host = request->queued;
    for (md_pair *pair = pairs; pair < end; pair++) {
        uint64_t bytes = md_pair_bytes(pair);
        if (!is_pageable(&pair->dst) && !is_pageable(&pair->src))
            continue;
        if (pair->path) {
            self->aside_bytes += at_once ? bytes : 0;
            self->pinned_on_host &= at_once;
        } else if (at_once) {
            pair->path = MD_SET_ASIDE;
            self->slot_bytes += bytes + -bytes % 64;
        } else {
            /* A destination with an id is pinned for reading only, which the driver refuses. */
            bool by_driver = md_is_flat(pair) && bytes < PIPELINE_FLOOR && short_ones <= MD_FEW &&
                             !(pair->dst.host && pair->dst.id);
            pair->path = by_driver ? MD_DRIVER_STAGED : MD_STAGED;
        }
    }
}

int md_route(md_copier *self, const md_pair *pairs, uint64_t count)
{
    md_copy_request *request = self->request;
    md_answer last[2] = {0};
    uint64_t room = count;
    bool all_known = true;
    if (!(request->routed = malloc(room * sizeof *pairs)))
        return MD_NO_MEMORY;
    for (const md_pair *pair = pairs; pair < pairs + count; pair++) {
        all_known &= pair->count && pair->dst.known && pair->src.known &&
                     !(pair->dst.host && pair->src.host);
        if (pair->count && pair->dst.host && pair->src.host) {
            md_pair *on_host = append(request, &room, pair);
            on_host->path = MD_MEMMOVE;
            for (int dst = 0; request->queued && dst < 2; dst++)
                md_locate(on_host, dst, &last[dst]);
        }
    }
    request->host_count = request->routed_count;
    /* A plan has mostly located its pairs already. */
    if (all_known)
        memcpy(request->routed, pairs, (request->routed_count = count) * sizeof *pairs);
    for (const md_pair *pair = pairs; !all_known && pair < pairs + count; pair++)
        if (pair->count && !(pair->dst.host && pair->src.host) &&
            append_located(request, &room, *pair, last))
            return MD_NO_MEMORY;
    if (!all_known)
        route_pageable(self);
    md_route_on_gpu(self, request->routed, request->routed_count);
    unsigned paths = 0;
    for (uint64_t i = 0; i < request->routed_count; i++)
        paths |= request->routed[i].path;
    request->paths |= paths & MD_SET_ASIDE ? (paths ^ MD_SET_ASIDE) | MD_STAGED : paths;
    return 0;
}
