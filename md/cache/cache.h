/* The region table: every pin of every domain and context, who holds it, and what is idle.
 *
 * One mutex guards it. Nothing allocates, frees, pins or waits under that mutex, because the
 * watcher needs it, and any thread's munmap waits for the watcher. So callers bring the memory
 * for regions and holds, and they do the pinning:
 *
 *   insert or claim -> PENDING -> commit -> LIVE -> QUEUED -> take_queued -> UNPINNING -> forget
 */
#pragma once

#include "base/list.h"
#include "base/tree.h"
#include "watcher.h"

#include <semaphore.h>

enum { MD_READ = 1, MD_WRITE = 2, MD_REMOTE = 4 | 8 | 16, MD_IMPLIES_WRITE = 8 | 16 };

typedef struct {
    uint64_t hits, misses, evictions, invalidations, regions, bytes;
} md_stats;

/* A context's share of the table. The limits bound its idle regions. */
typedef struct {
    md_link idle; /* longest idle first */
    uint64_t idle_regions, idle_bytes, max_regions, max_bytes;
    md_stats stats;
    unsigned users; /* its context and regions; the caller counts them */
} md_cache;

/* What shows that a region still has the pages at its addresses. */
typedef enum {
    MD_BY_OWNER,   /* only an open hold's owner */
    MD_BY_WATCHER,
    MD_BY_ID,      /* buffer ids, which the caller checks after a hit */
} md_proof;

typedef enum { MD_PENDING, MD_LIVE, MD_QUEUED, MD_UNPINNING } md_state;

typedef struct md_region {
    md_node node;
    struct md_region *same_hash;
    const void *key; /* its domain; all instances of an exclusive domain have one key */
    md_cache *cache;
    uintptr_t proved_start, proved_end; /* the part that the proof speaks for */
    md_link refs, queue;
    uint32_t ref_count;
    uint8_t state, proof, access, mem_type;
    bool findable, cacheable, exclusive, stale;
    bool indivisible; /* when idle it serves no smaller request, whose hold its rest could end */
    pthread_t thread; /* the one that pins or unpins it */
    uint64_t unpin_seq;   /* its number among the regions that have become QUEUED */
    void *domain, *handle, *ids; /* the caller's */
} md_region;

/* An object that keeps memory mapped, with the range that it was last seen to have. */
typedef struct {
    const void *object;
    uintptr_t start, end;
} md_owner;

typedef struct md_region_ref {
    md_link link;
    md_region *region;    /* NULL once released or stale; read it with md_ref_region */
    uintptr_t start, end; /* the bytes that it is held for */
    md_owner owner;
    const void *key;
    /* The region's oldest hold when this one was made, if that has another owner. */
    const struct md_region_ref *oldest_ref;
    struct md_region_ref *next; /* the caller's */
    void *registration;         /* likewise */
    const void *view;     /* likewise: one of that owner's */
} md_region_ref;

typedef struct {
    md_cache *cache;
    const void *key;
    uintptr_t start, end;           /* aligned */
    uintptr_t used_start, used_end; /* the buffer's own bytes */
    md_owner owner;
    uint64_t max_length;
    uint8_t access, mem_type;
    bool findable, cacheable, exclusive;
    bool owners_verified; /* the owners of overlapping holds were just checked */
} md_request;

typedef enum {
    MD_HIT,
    MD_NEW,     /* the region is PENDING */
    MD_BUSY,    /* something is in the way: unpin what is dead, wait and ask again */
    MD_NESTED,  /* this very thread is pinning or unpinning what is in the way */
    MD_DENIED,  /* an open region with fewer rights is in the way */
} md_outcome;

/* Posted when the watcher leaves a region to unpin. */
extern sem_t md_cache_wakeup;

/* Empties the table without touching what was in it: at start, and in a forked child. */
void md_cache_reset(void);
const char *md_cache_start_watcher(void);
void md_cache_init(md_cache *cache, uint64_t max_regions, uint64_t max_bytes);
md_stats md_cache_stats(const md_cache *cache);

/* Holds one region that serves the whole request, if there is one. */
md_region *md_cache_find(const md_request *request, md_region_ref *ref);

/* Adds a region, zeroed but for its proved range, and holds it. With `merge` it also takes in
 * the overlapping regions, within bounds. */
void md_cache_insert(const md_request *request, md_region *region, md_region_ref *ref, bool merge);

/* For an exclusive domain: holds whatever covers `cursor`, or `spare` for the gap there. */
md_outcome md_cache_claim(const md_request *request, uintptr_t cursor, md_region *spare,
                          md_region_ref *ref, md_region **held);

/* Records a PENDING region's proof. Get it before pinning, so that no change is missed. New host
 * regions start as MD_BY_WATCHER, to hear of events from the moment that they are watched. */
void md_cache_prove(md_region *region, md_proof proof, bool cacheable);
void md_cache_commit(md_region *region, unsigned access);
/* Takes a region out of the table, with any holds: after its unpin, or its failed pin. */
void md_cache_forget(md_region *region);

/* Holds the next sound exclusive region over a range, PENDING ones too, and returns it.
 * `last` is NULL, or what the call before returned. */
md_region *md_cache_ref_exclusive(uintptr_t start, uintptr_t end, const md_region *last, md_region_ref *ref);
/* Holds part of a region that is PENDING on this thread. */
void md_cache_ref_pending(md_region *region, uintptr_t start, uintptr_t end, md_region_ref *ref);

md_region *md_ref_region(const md_region_ref *ref);
void md_cache_release(md_region_ref *ref);
/* Releases a hold whose owner has let go of a range. Its region does not stay idle. */
void md_cache_abandon(md_region_ref *ref, uintptr_t start, uintptr_t end);
/* The region's pages in a range are gone: nothing finds it again, and holds there are stale. */
void md_cache_expire(md_region *region, uintptr_t start, uintptr_t end);
/* Evicts the idle regions of a cache and a domain; NULL means any. Returns how many. */
size_t md_cache_evict(const md_cache *cache, const void *domain);
void md_cache_evict_range(uintptr_t start, uintptr_t end);
/* Keeps nothing idle from now on, for those same regions. */
void md_cache_stop_keeping(md_cache *cache, const void *domain);

bool md_cache_has_queued(void);
/* The latest `death`. */
uint64_t md_cache_last_unpin_seq(void);
/* Moves every QUEUED region to `list`, for this thread to unpin. */
void md_cache_take_queued(md_link *list);
/* Returns once every unmap begun so far has been heard of; false if that takes too long. */
bool md_cache_settle(void);
/* Calls `visit` under the mutex for each region that overlaps a range. */
md_region *md_cache_walk(uintptr_t start, uintptr_t end, md_visitor *visit, void *argument);
