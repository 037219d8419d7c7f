/* The region table: the pins of every domain and context, and the references to them.
 *
 * One mutex guards it. Nothing allocates, frees, pins or waits under that mutex, because the
 * watcher needs it, and any thread's munmap waits for the watcher. So callers bring the memory
 * for regions and references, and they do the pinning:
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

/* A context's share of the table. A region is idle when it is pinned but has no references, and the
 * limits apply to idle regions only. */
typedef struct {
    md_link idle; /* longest idle first */
    md_link link; /* in the table's list of the caches that have LIVE regions */
    uint64_t idle_regions, idle_bytes, max_regions, max_bytes;
    md_stats stats;
    unsigned users; /* its context and regions; the caller counts them */
} md_cache;

/* A region's proof: what shows that the pages it pinned are still the ones at its addresses. */
typedef enum {
    MD_BY_OWNER,   /* only the owner of a reference, which keeps the memory mapped */
    MD_BY_WATCHER,
    MD_BY_ID,      /* buffer ids, which the caller checks after a hit */
} md_proof;

typedef enum { MD_PENDING, MD_LIVE, MD_QUEUED, MD_UNPINNING } md_state;

/* The subsets of the table's tree. Any number of regions may overlap, so each walk looks only at
 * the regions that can matter to it. */
typedef enum {
    MD_ALL,
    MD_FINDABLE,  /* LIVE, and may serve hits */
    MD_LEAVING,   /* stale, QUEUED or UNPINNING */
    MD_OUTERMOST, /* PENDING or LIVE, and not nested in another region */
} md_subset;

typedef struct md_region {
    md_node node;
    struct md_region *same_hash;
    const void *key; /* its domain; all instances of an exclusive domain have one key */
    md_cache *cache;
    uintptr_t proved_start, proved_end; /* the part that the proof speaks for */
    /* Its largest mapping, once a hit has found that the region lies in several. */
    uintptr_t mapping_start, mapping_end;
    md_link refs, queue;
    uint32_t ref_count;
    uint8_t state, proof, access, mem_type;
    /* A findable region may serve hits, and a cacheable one may stay pinned while it is idle. An
     * exclusive region belongs to a domain in which no two pins may overlap. A stale region has
     * lost some of its pages. */
    bool findable, cacheable, exclusive, stale;
    /* This exclusive pin spans several VMM chunks, and freeing any of them invalidates all of it.
     * So while it is idle, do not reuse it for a smaller request: that registration would go stale
     * when an unrelated chunk is freed. */
    bool indivisible;
    pthread_t thread; /* the thread that pins or unpins the region */
    uint64_t unpin_seq;   /* its sequence number in the unpin queue */
    /* For the caller; the table only compares `domain`. `object` is the public Region, once one has
     * been asked for. */
    void *domain, *handle, *ids, *object;
    uint64_t vouched; /* the last verification that found a live owner of its request's bytes */
    /* A region is nested in a later one that covers it with the same proof and at least its rights.
     * For as long as the later one has its pages, so has the nested one, and a miss need not look at
     * it. `inner` lists the regions that are nested in this one, through their `nesting` links. */
    md_link inner, nesting;
} md_region;

/* An object that keeps memory mapped, with the range that it was last seen to have. */
typedef struct {
    const void *object;
    uintptr_t start, end;
} md_owner;

/* A reference to a region, which keeps the region pinned. */
typedef struct md_region_ref {
    md_link link;
    md_region *region;    /* NULL once released or stale; read it with md_ref_region */
    uintptr_t start, end; /* the bytes that the reference is for */
    md_owner owner;
    const void *key;
    /* The region's oldest reference at the time this one was made, or NULL if the two have the same
     * owner. */
    const struct md_region_ref *oldest_ref;
    struct md_region_ref *next; /* for the caller: the next in its own list */
    void *registration;         /* for the caller: the registration that has this reference */
    const void *view;     /* for the caller: one of the owner's views */
    uint64_t verified;    /* for the caller: the last verification that looked at it */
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
    uint64_t verification; /* the number of this request's check of other owners, or 0 */
} md_request;

typedef enum {
    MD_HIT,
    MD_NEW,     /* the region is PENDING */
    MD_BUSY,    /* a region is in the way: drain the unpin queue, wait and ask again */
    MD_NESTED,  /* this very thread is pinning or unpinning what is in the way */
    MD_DENIED,  /* a region in use, with fewer rights, is in the way */
} md_outcome;

/* This is posted when the watcher has queued a region for unpinning, to wake the progress
 * thread. */
extern sem_t md_cache_wakeup;

/* Empties the table without touching what was in it: at start, and in a forked child. */
void md_cache_reset(void);
/* Starts the watcher, unless it runs. */
md_watcher_problem md_cache_start_watcher(void);
void md_cache_init(md_cache *cache, uint64_t max_regions, uint64_t max_bytes);
md_stats md_cache_stats(const md_cache *cache);

/* Takes a reference to one region that serves the whole request and returns the region, or returns
 * NULL if there is none. */
md_region *md_cache_find(const md_request *request, md_region_ref *ref);

/* Adds a PENDING region, which must be zeroed but for its proved range, and takes a reference to
 * it. With `merge`, the region grows to cover the regions that it overlaps, within bounds. */
void md_cache_insert(const md_request *request, md_region *region, md_region_ref *ref, bool merge);

/* For an exclusive domain: takes a reference to the region that covers `cursor`, or adds `spare` to
 * fill the gap there. Sets `*found` to whichever it referenced. */
md_outcome md_cache_claim(const md_request *request, uintptr_t cursor, md_region *spare,
                          md_region_ref *ref, md_region **found);

/* Records a PENDING region's proof. Get the proof before pinning, so that no change is missed. A
 * new host region starts as MD_BY_WATCHER, so that it receives events from the moment that its
 * pages are watched. */
void md_cache_prove(md_region *region, md_proof proof, bool cacheable);
/* Makes a PENDING region LIVE, now that it is pinned with the rights in `access`. */
void md_cache_commit(md_region *region, unsigned access);
/* Removes a region from the table and detaches its references. Call it after the region's unpin, or
 * after its pin has failed. */
void md_cache_forget(md_region *region);

/* Takes a reference to the next exclusive region in a range that is PENDING or LIVE and not stale,
 * and returns the region. `last` is NULL, or what the previous call returned. */
md_region *md_cache_ref_exclusive(uintptr_t start, uintptr_t end, const md_region *last,
                                  md_region_ref *ref);
/* Takes a reference to part of a region that this thread is pinning, unless the region is stale. */
void md_cache_ref_pending(md_region *region, uintptr_t start, uintptr_t end, md_region_ref *ref);

/* Returns the reference's region, or NULL once the reference is released or stale. */
md_region *md_ref_region(const md_region_ref *ref);
/* Releases a reference. Releasing it again does nothing. */
void md_cache_release(md_region_ref *ref);
/* Releases a reference whose owner has given up the memory in a range. The region is not kept once
 * it is idle. */
void md_cache_abandon(md_region_ref *ref, uintptr_t start, uintptr_t end);
/* Records that the region's pages in a range are gone. No lookup finds the region again, and the
 * references to that range become stale. */
void md_cache_expire(md_region *region, uintptr_t start, uintptr_t end);
/* Evicts the idle regions of a cache and a domain; NULL means any. Returns how many. */
size_t md_cache_evict(const md_cache *cache, const void *domain);
/* Evicts the idle regions that overlap a range. */
void md_cache_evict_range(uintptr_t start, uintptr_t end);
/* Evicts the idle regions of a cache, or of a domain if `cache` is NULL. Those that are in use will
 * be unpinned as soon as they become idle. */
void md_cache_stop_keeping(md_cache *cache, const void *domain);

/* Whether any region is QUEUED. This takes no lock. */
bool md_cache_has_queued(void);
/* Returns the `unpin_seq` of the region that was queued last. */
uint64_t md_cache_last_unpin_seq(void);
/* Moves every QUEUED region to `list`, for this thread to unpin. */
void md_cache_take_queued(md_link *list);
/* Waits until the watcher has handled every unmap begun so far. Returns false if that takes too
 * long. */
bool md_cache_settle(void);
/* Calls `visit` under the mutex for each region that overlaps a range. */
md_region *md_cache_walk(uintptr_t start, uintptr_t end, md_visitor *visit, void *argument);
/* Works as md_cache_walk does, on one subset. */
md_region *md_cache_walk_subset(md_subset subset, uintptr_t start, uintptr_t end, md_visitor *visit,
                                void *argument);
/* Returns how many times nested regions have become outermost again. A check of the outermost
 * regions, one by one, is complete only if this number did not change meanwhile. */
uint64_t md_cache_exposures(void);
/* Returns how many times an exclusive region has gone stale, or an owner has abandoned one. */
uint64_t md_cache_exclusive_losses(void);
