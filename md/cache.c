#include "cache.h"

#include "thread.h"

#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

enum {
    HASH_BITS = 17,
    /* A merged region is at most this many times the request, so that a window that slides
     * over a large buffer pins a constant multiple of what it covers. */
    MERGE_FACTOR = 4,
    MERGE_FLOOR = 256 << 10,
    WITNESSES = 8, /* how many holds a hit looks through for its own owner */
    SETTLE_NANOSECONDS = 20000000,
};

sem_t md_cache_wakeup;

static pthread_mutex_t lock;
static md_node *tree;
static md_link dead;
static atomic_bool has_dead;
/* Most hits start where their region does. This finds those in constant time. */
static md_region *by_start[1 << HASH_BITS];

#define REGION(node) ((md_region *)(node))
#define LOCKED for (bool once = !pthread_mutex_lock(&lock); once; once = pthread_mutex_unlock(&lock))

static uintptr_t least(uintptr_t a, uintptr_t b) { return a < b ? a : b; }
static uintptr_t most(uintptr_t a, uintptr_t b) { return a > b ? a : b; }
static uint64_t length(const md_region *region) { return region->node.end - region->node.start; }

static md_region **bucket(uintptr_t start)
{
    return &by_start[(uint64_t)start * 0x9e3779b97f4a7c15u >> (64 - HASH_BITS)];
}

void md_cache_reset(void)
{
    pthread_mutex_init(&lock, NULL);
    sem_init(&md_cache_wakeup, 0, 0);
    /* Reading first spares a forked child the copy of pages that hold nothing. */
    for (size_t i = 0; tree && i < sizeof by_start / sizeof *by_start; i++)
        if (by_start[i])
            by_start[i] = NULL;
    tree = NULL;
    md_list_init(&dead);
    has_dead = false;
}

void md_cache_init(md_cache *cache, uint64_t max_regions, uint64_t max_bytes)
{
    *cache = (md_cache){.max_regions = max_regions, .max_bytes = max_bytes, .users = 1};
    md_list_init(&cache->idle);
}

md_stats md_cache_stats(const md_cache *cache)
{
    md_stats stats = {0};
    LOCKED stats = cache->stats;
    return stats;
}

/* A region's life. All of these need the mutex. */

static bool is_idle(const md_region *region) { return region->state == MD_LIVE && !region->holders; }

static void leave_idle(md_region *region)
{
    if (md_list_empty(&region->queue))
        return;
    md_list_remove(&region->queue);
    region->cache->idle_regions--;
    region->cache->idle_bytes -= length(region);
}

static void bury(md_region *region)
{
    leave_idle(region);
    region->state = MD_DEAD;
    region->cache->stats.regions--;
    region->cache->stats.bytes -= length(region);
    md_list_append(&dead, &region->queue);
    has_dead = true;
}

static void evict(md_region *region)
{
    region->cache->stats.evictions++;
    bury(region);
}

static bool fits(const md_region *region)
{
    return region->keepable && region->findable && region->cache->max_regions &&
           length(region) <= region->cache->max_bytes;
}

static void make_room(const md_region *region)
{
    md_cache *cache = region->cache;
    while (cache->idle_regions >= cache->max_regions ||
           cache->idle_bytes > cache->max_bytes - length(region))
        evict(MD_CONTAINER(cache->idle.next, md_region, queue));
}

static void lost_last_hold(md_region *region)
{
    if (!fits(region)) {
        bury(region);
        return;
    }
    make_room(region);
    md_list_append(&region->cache->idle, &region->queue);
    region->cache->idle_regions++;
    region->cache->idle_bytes += length(region);
}

static void attach(const md_request *request, md_region *region, md_hold *hold)
{
    leave_idle(region);
    region->holders++;
    hold->region = region;
    hold->start = most(request->used_start, region->node.start);
    hold->end = least(request->used_end, region->node.end);
    hold->owner = request->owner;
    hold->key = request->key;
    md_list_append(&region->holds, &hold->link);
}

static void detach(md_hold *hold)
{
    md_list_remove(&hold->link);
    hold->region->holders--;
    hold->region = NULL;
}

static void expire(md_region *region, uintptr_t start, uintptr_t end)
{
    if (region->state > MD_LIVE)
        return;
    region->cache->stats.invalidations += !region->stale;
    region->stale = true;
    region->findable = false;
    for (md_link *link = region->holds.next; link != &region->holds;) {
        md_hold *hold = MD_CONTAINER(link, md_hold, link);
        link = link->next;
        /* An exclusive pin must go as a whole, or it would catch whatever is mapped there next. */
        if (region->exclusive || (hold->start < end && start < hold->end))
            detach(hold);
    }
    if (is_idle(region))
        bury(region);
}

static bool expire_watched(md_node *node, void *argument)
{
    const md_node *gone = argument;
    if (REGION(node)->proof == MD_BY_WATCHER)
        expire(REGION(node), gone->start, gone->end);
    return false;
}

static void pages_gone(uintptr_t start, uintptr_t end)
{
    bool had_dead = has_dead;
    md_tree_walk(tree, start, end, expire_watched, &(md_node){.start = start, .end = end});
    if (has_dead && !had_dead)
        sem_post(&md_cache_wakeup);
}

const char *md_cache_start_watcher(void) { return md_watcher_start(&lock, pages_gone); }

/* Lets go of the mutex until the watcher has caught up. */
static bool settle(void)
{
    for (uint64_t deadline = 0; md_watcher_busy();) {
        uint64_t now = md_nanoseconds();
        if (deadline && now > deadline)
            return false;
        deadline = deadline ? deadline : now + SETTLE_NANOSECONDS;
        pthread_mutex_unlock(&lock);
        sched_yield();
        pthread_mutex_lock(&lock);
    }
    return true;
}

bool md_cache_settle(void)
{
    bool settled = false;
    LOCKED settled = settle();
    return settled;
}

/* Hits. */

static bool is_ours(const md_request *request, const md_region *region)
{
    return region->key == request->key && region->state == MD_LIVE && region->findable &&
           region->mem_type == request->mem_type &&
           (region->cache == request->cache || (region->exclusive && region->holders));
}

/* An owner that is registered and has not moved cannot have been unmapped by a thread that is
 * still on its way, so it spares the question to the kernel. */
static bool has_witness(const md_request *request, const md_region *region)
{
    const md_link *link = region->holds.next;
    for (int i = 0; link != &region->holds && (i < WITNESSES || request->audited); i++) {
        const md_hold *hold = MD_CONTAINER(link, md_hold, link);
        if (hold->owner.object && !memcmp(&hold->owner, &request->owner, sizeof hold->owner))
            return true;
        if (request->audited && region->proof == MD_BY_OWNER && hold->owner.object &&
            hold->owner.start <= request->used_start && request->used_end <= hold->owner.end)
            return true;
        link = link->next;
    }
    return false;
}

typedef struct {
    const md_request *request;
    bool settled, needs_settling;
} search;

static bool serves(md_node *node, void *argument)
{
    search *state = argument;
    const md_request *request = state->request;
    const md_region *region = REGION(node);
    if (!is_ours(request, region) || node->end < request->end || request->access & ~region->access ||
        request->used_start < region->proved_start || request->used_end > region->proved_end)
        return false;
    if (region->indivisible && !region->holders && length(region) > request->end - request->start)
        return false;
    if (region->proof == MD_BY_ID || has_witness(request, region))
        return true;
    state->needs_settling = region->proof == MD_BY_WATCHER && !state->settled;
    return region->proof == MD_BY_WATCHER;
}

static md_region *lookup(search *state)
{
    const md_request *request = state->request;
    for (md_region *region = *bucket(request->start); region; region = region->same_hash)
        if (region->node.start == request->start && serves(&region->node, state))
            return region;
    return REGION(md_tree_walk(tree, request->end - 1, request->start + 1, serves, state));
}

md_region *md_cache_find(const md_request *request, md_hold *hold)
{
    if (!request->findable)
        return NULL;
    search state = {request, false, false};
    md_region *region = NULL;
    LOCKED {
        region = lookup(&state);
        if (region && state.needs_settling && md_watcher_busy()) {
            state.settled = settle();
            region = state.settled ? lookup(&state) : NULL;
        }
        if (region)
            attach(request, region, hold);
    }
    return region;
}

static bool is_open_exclusive(md_node *node, void *unused)
{
    (void)unused;
    return REGION(node)->exclusive && REGION(node)->state == MD_LIVE && REGION(node)->holders;
}

uintptr_t md_cache_keep(uintptr_t start, uintptr_t end, md_hold *hold)
{
    LOCKED {
        md_region *region = REGION(md_tree_walk(tree, start, end, is_open_exclusive, NULL));
        if (region) {
            attach(&(md_request){.used_start = start, .used_end = end}, region, hold);
            end = region->node.end;
        }
    }
    return end;
}

/* Misses. */

static void add(const md_request *request, md_region *region, md_hold *hold)
{
    region->key = request->key;
    region->cache = request->cache;
    region->mem_type = request->mem_type;
    region->keepable = request->keepable;
    region->exclusive = request->exclusive;
    region->thread = pthread_self();
    md_list_init(&region->holds);
    md_list_init(&region->queue);
    md_tree_insert(&tree, &region->node);
    region->same_hash = *bucket(region->node.start);
    *bucket(region->node.start) = region;
    attach(request, region, hold);
}

typedef struct {
    const md_request *request;
    md_region *region;
} merger;

static bool take_in(md_node *node, void *argument)
{
    const md_request *request = ((merger *)argument)->request;
    md_region *merged = ((merger *)argument)->region;
    const md_region *other = REGION(node);
    uintptr_t start = least(merged->node.start, node->start), end = most(merged->node.end, node->end);
    uint64_t bound = most((request->end - request->start) * MERGE_FACTOR, MERGE_FLOOR);
    /* Device memory is proved for one allocation, which merging must not leave. */
    bool joins = other->proof == MD_BY_WATCHER
        ? other->proved_start < merged->proved_end && merged->proved_start < other->proved_end
        : other->proved_start == merged->proved_start && other->proved_end == merged->proved_end;
    if (joins && is_ours(request, other) && other->keepable &&
        !((other->access ^ request->access) & MD_REMOTE) &&
        end - start <= least(bound, request->max_length)) {
        merged->node.start = start;
        merged->node.end = end;
        merged->access |= other->access;
        merged->proved_start = least(merged->proved_start, other->proved_start);
        merged->proved_end = most(merged->proved_end, other->proved_end);
    }
    return false;
}

void md_cache_insert(const md_request *request, md_region *region, md_hold *hold, bool merge)
{
    region->node.start = request->start;
    region->node.end = request->end;
    region->access = request->access;
    LOCKED {
        /* An event that is still on its way would be taken for the loss of this region. */
        bool settled = request->mem_type || settle();
        region->findable = request->findable && settled;
        region->proof = !request->mem_type && settled ? MD_BY_WATCHER : MD_BY_OWNER;
        if (merge && region->findable && request->keepable)
            md_tree_walk(tree, request->start, request->end, take_in, &(merger){request, region});
        add(request, region, hold);
    }
}

static bool has_key(md_node *node, void *key) { return REGION(node)->key == key; }

static md_outcome claim(const md_request *request, uintptr_t cursor, md_region *spare,
                        md_hold *hold, md_region **held)
{
    if (!request->mem_type && !settle())
        return MD_BUSY;
    md_region *next = REGION(md_tree_walk(tree, cursor, request->end, has_key, (void *)request->key));
    if (next && is_idle(next)) {
        bool inside = request->start <= next->node.start && next->node.end <= request->end;
        if (!inside || !is_ours(request, next) || request->access & ~next->access)
            evict(next);
    }
    if (next && next->state != MD_LIVE)
        return next->state != MD_DEAD && pthread_equal(next->thread, pthread_self()) ? MD_NESTED
                                                                                     : MD_BUSY;
    if (next && next->node.start <= cursor) {
        if (request->access & ~next->access)
            return MD_DENIED;
        attach(request, *held = next, hold);
        return MD_HIT;
    }
    uintptr_t end = next ? next->node.start : request->end;
    spare->node.start = spare->proved_start = cursor;
    spare->node.end = spare->proved_end = cursor + least(end - cursor, request->max_length);
    spare->access = request->access;
    spare->findable = true;
    spare->proof = request->mem_type ? MD_BY_OWNER : MD_BY_WATCHER;
    add(request, *held = spare, hold);
    return MD_NEW;
}

md_outcome md_cache_claim(const md_request *request, uintptr_t cursor, md_region *spare,
                          md_hold *hold, md_region **held)
{
    md_outcome outcome = MD_BUSY;
    LOCKED outcome = claim(request, cursor, spare, hold, held);
    return outcome;
}

void md_cache_prove(md_region *region, md_proof proof, bool keepable)
{
    LOCKED {
        region->proof = proof;
        region->keepable &= keepable;
    }
}

static bool supersede(md_node *node, void *argument)
{
    const md_region *region = argument;
    md_region *old = REGION(node);
    if (old != region && old->key == region->key && old->cache == region->cache &&
        old->state == MD_LIVE && old->findable && !(old->access & ~region->access) &&
        region->node.start <= node->start && node->end <= region->node.end &&
        region->proved_start <= most(old->proved_start, node->start) &&
        least(old->proved_end, node->end) <= region->proved_end) {
        old->findable = false;
        if (!old->holders)
            bury(old);
    }
    return false;
}

void md_cache_commit(md_region *region, unsigned access)
{
    LOCKED {
        region->state = MD_LIVE;
        region->access = (uint8_t)access;
        region->cache->stats.regions++;
        region->cache->stats.bytes += length(region);
        if (fits(region)) {
            md_tree_walk(tree, region->node.start, region->node.end, supersede, region);
            make_room(region);
        }
        if (!region->holders)
            lost_last_hold(region);
    }
}

void md_cache_forget(md_region *region)
{
    LOCKED {
        while (!md_list_empty(&region->holds))
            detach(MD_CONTAINER(region->holds.next, md_hold, link));
        md_tree_remove(&tree, &region->node);
        md_region **place = bucket(region->node.start);
        while (*place != region)
            place = &(*place)->same_hash;
        *place = region->same_hash;
    }
}

/* Letting go. */

md_region *md_hold_region(const md_hold *hold)
{
    md_region *region = NULL;
    LOCKED region = hold->region;
    return region;
}

void md_cache_release(md_hold *hold)
{
    LOCKED {
        md_region *region = hold->region;
        if (region)
            detach(hold);
        if (region && is_idle(region))
            lost_last_hold(region);
    }
}

void md_cache_expire(md_region *region, uintptr_t start, uintptr_t end)
{
    LOCKED expire(region, start, end);
}

typedef struct {
    const md_cache *cache;
    const void *domain;
    bool for_good;
    size_t evicted;
} eviction;

static bool evict_matching(md_node *node, void *argument)
{
    eviction *which = argument;
    md_region *region = REGION(node);
    if ((which->cache && region->cache != which->cache) ||
        (which->domain && region->domain != which->domain))
        return false;
    region->keepable &= !which->for_good;
    if (is_idle(region)) {
        evict(region);
        which->evicted++;
    }
    return false;
}

size_t md_cache_evict(const md_cache *cache, const void *domain)
{
    eviction which = {cache, domain, false, 0};
    md_cache_walk(0, UINTPTR_MAX, evict_matching, &which);
    return which.evicted;
}

void md_cache_evict_range(uintptr_t start, uintptr_t end)
{
    md_cache_walk(start, end, evict_matching, &(eviction){0});
}

void md_cache_retire(md_cache *cache, const void *domain)
{
    if (cache && cache->users == 1)
        return;
    md_cache_walk(0, UINTPTR_MAX, evict_matching, &(eviction){cache, domain, true, 0});
}

bool md_cache_has_dead(void) { return has_dead; }

void md_cache_take_dead(md_link *list)
{
    md_list_init(list);
    LOCKED {
        while (!md_list_empty(&dead)) {
            md_region *region = MD_CONTAINER(dead.next, md_region, queue);
            md_list_remove(&region->queue);
            md_list_append(list, &region->queue);
            region->state = MD_UNPINNING;
            region->thread = pthread_self();
        }
        has_dead = false;
    }
}

md_region *md_cache_walk(uintptr_t start, uintptr_t end, md_visitor *visit, void *argument)
{
    md_node *found = NULL;
    LOCKED found = md_tree_walk(tree, start, end, visit, argument);
    return REGION(found);
}
