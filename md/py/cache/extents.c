/* Chooses what to pin for a registration's views: the extent, the rights, and which views to
 * join. */
#include "registration.h"

#include "cuda/driver.h"

#include <unistd.h>

/* The most of a base array that extent="auto" pins for a small view of it. */
static const uintptr_t UNASKED_LIMIT = 1 << 30;
static const uintptr_t BRIDGE_FLOOR = 64 << 10;

static int rights(const md_registration *reg, const md_view *view, unsigned *access)
{
    *access = md_rights_for(reg, view);
    if (!(*access & MD_WRITE && view->readonly))
        return 0;
    return MD_FAIL(md_python.InvalidParamError,
                   "cannot register %zu bytes at %p for writing: the buffer is read-only; "
                   "leave WRITE, REMOTE_WRITE and REMOTE_ATOMIC out of access",
                   view->length, (void *)view->address);
}

static bool in_one_allocation(const md_run *run, const md_view *next)
{
    md_pointer found;
    return next->mem_type <= MD_CUDA_MANAGED && md_cuda_running() &&
           !md_cuda_pointer(next->address, &found) && found.known && found.start <= run->start;
}

static bool joins(const md_registration *reg, const md_domain *domain, const md_run *run,
                  const md_run *next)
{
    const md_view *view = next->view;
    uintptr_t mask = domain->alignment - 1;
    bool exclusive = md_is_exclusive(domain, view->mem_type);
    bool same_base = view->owner && view->owner == run->owner.object &&
                     view->base == run->owner.start &&
                     view->base + view->base_length == run->owner.end;
    if (view->device != run->view->device || next->start < run->start ||
        (next->access != run->access && !same_base))
        return false;
    /* Do not grow a run past `max_reg`. It would be cut into pieces without regard to the views,
     * perhaps in the middle of one. */
    uintptr_t joined = ((next->end + mask) & ~mask) - (run->start & ~mask);
    if (next->end > run->end && joined > domain->max_reg)
        return false;
    /* Join two owners' host buffers only if no whole page lies between them. Such a page belongs to
     * another allocation, and unmapping it would invalidate both registrations. */
    if (!same_base && view->mem_type == MD_HOST)
        mask &= (uintptr_t)getpagesize() - 1;
    if ((next->start & ~mask) > ((run->end + mask) & ~mask)) {
        /* A gap inside one array is pinned too if it is small, and exposes nothing to a peer. */
        uintptr_t gap = next->start - run->end;
        return same_base && reg->extent == MD_AUTO && !exclusive &&
               (!(next->access & MD_REMOTE) || domain->cache_remote) &&
               (gap <= BRIDGE_FLOOR || gap / 3 <= view->length);
    }
    if (same_base)
        return true;
    if (view->mem_type != MD_HOST)
        return in_one_allocation(run, view);
    /* Do not join two owners in an exclusive pin. The pin could outlive one of them, and would then
     * cover the bytes of whatever is allocated there next. */
    return !exclusive || view->owner == run->view->owner;
}

/* Shrinks a run back to its views if their base array is over the limit and more than twice their
 * size. Such a run may use existing pins, but makes no new one. */
static void limit(md_run *run, uintptr_t asked, uintptr_t views_end)
{
    uintptr_t length = run->end - run->start;
    if (length > UNASKED_LIMIT && length / 2 > asked) {
        run->start = run->view->address;
        run->end = views_end;
        run->hit_only = true;
    }
}

Py_ssize_t md_choose_extents(const md_registration *reg, const md_domain *domain,
                             md_view *const *views, Py_ssize_t count, md_run *runs)
{
    /* By default an exclusive pin covers the whole base array, because another library's copy fails
     * if it runs past the end of such a pin. */
    bool automatic =
        reg->extent == MD_AUTO && views[0]->mem_type == MD_HOST && md_is_exclusive(domain, MD_HOST);
    bool whole = automatic || reg->extent == MD_OWNER;
    uintptr_t asked = 0, views_end = 0;
    Py_ssize_t made = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        const md_view *view = views[i];
        md_owner owner = {view->owner, view->base, view->base + view->base_length};
        uintptr_t end = view->address + view->length;
        md_run next = {.view = view, .start = whole ? owner.start : view->address,
                       .end = whole ? owner.end : end, .owner = owner};
        md_run *run = runs + made - !!made;
        if (rights(reg, view, &next.access))
            return -1;
        if (made && joins(reg, domain, run, &next)) {
            run->end = md_max(next.end, run->end);
            run->access |= next.access;
            if (memcmp(&run->owner, &owner, sizeof owner))
                run->owner = (md_owner){0};
        } else {
            if (made && automatic)
                limit(run, asked, views_end);
            runs[made++] = next;
            asked = views_end = 0;
        }
        if (end > views_end) {
            asked += end - md_max(view->address, views_end);
            views_end = end;
        }
    }
    if (automatic)
        limit(&runs[made - 1], asked, views_end);
    return made;
}
