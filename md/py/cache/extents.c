/* What to pin for a holder's views: their extent, their rights, and which to join. */
#include "registration.h"

#include "cuda/driver.h"

#include <unistd.h>

static const uintptr_t UNASKED_LIMIT = 1 << 30; /* of a base array that `auto` pins for a view */
static const uintptr_t BRIDGE_FLOOR = 64 << 10;

static int rights(const md_registration *registration, const md_view *view, unsigned *access)
{
    *access = registration->access ? registration->access : view->readonly ? MD_READ : MD_READ | MD_WRITE;
    if (!(*access & MD_WRITE && view->readonly))
        return 0;
    PyErr_Format(md_python.InvalidParamError,
                 "cannot register %zu bytes at %p for writing: the buffer is read-only; "
                 "leave WRITE, REMOTE_WRITE and REMOTE_ATOMIC out of access",
                 view->length, (void *)view->address);
    return -1;
}

static bool in_one_allocation(const md_run *run, const md_view *next)
{
    md_pointer found;
    return next->mem_type <= MD_CUDA_MANAGED && md_cuda_running() &&
           !md_cuda_pointer(next->address, &found) && found.known && found.start <= run->start;
}

static bool joins(const md_registration *registration, const md_domain *domain, const md_run *run,
                  const md_run *next)
{
    const md_view *view = next->view;
    uintptr_t mask = domain->alignment - 1;
    bool same_base = view->owner && view->owner == run->owner.object &&
                     view->base == run->owner.start &&
                     view->base + view->base_length == run->owner.end;
    if (view->device != run->view->device || next->start < run->start ||
        (next->access != run->access && !same_base))
        return false;
    /* A run over `max_reg` is cut where no view is looked at, so it grows no further. */
    uintptr_t joined = ((next->end + mask) & ~mask) - (run->start & ~mask);
    if (next->end > run->end && joined > domain->max_reg)
        return false;
    /* A whole page between two owners is a stranger's, whose loss must not count as theirs. */
    if (!same_base && view->mem_type == MD_HOST)
        mask &= (uintptr_t)getpagesize() - 1;
    if ((next->start & ~mask) > ((run->end + mask) & ~mask)) {
        /* A gap inside one array is pinned too if it is small, and exposes nothing to a peer. */
        uintptr_t gap = next->start - run->end;
        return same_base && registration->extent == MD_AUTO && !domain->exclusive &&
               (!(next->access & MD_REMOTE) || domain->cache_remote) &&
               (gap <= BRIDGE_FLOOR || gap / 3 <= view->length);
    }
    if (same_base)
        return true;
    if (view->mem_type != MD_HOST)
        return in_one_allocation(run, view);
    /* An exclusive pin over two owners could outlive one, and so cover a stranger's bytes. */
    return !domain->exclusive || view->owner == run->view->owner;
}

/* Shrinks a run back to its views if pinning their whole base would be a surprise. */
static void limit(md_run *run, uintptr_t asked, uintptr_t views_end)
{
    uintptr_t length = run->end - run->start;
    if (length > UNASKED_LIMIT && length / 2 > asked) {
        run->start = run->view->address;
        run->end = views_end;
        run->hit_only = true;
    }
}

Py_ssize_t md_choose_extents(const md_registration *registration, const md_domain *domain, md_view *const *views,
                   Py_ssize_t count, md_run *runs)
{
    /* Other libraries' copies fail where they leave an exclusive pin, so it covers the base. */
    bool automatic =
        registration->extent == MD_AUTO && domain->exclusive && views[0]->mem_type == MD_HOST;
    bool whole = automatic || registration->extent == MD_OWNER;
    uintptr_t asked = 0, views_end = 0;
    Py_ssize_t made = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        const md_view *view = views[i];
        md_owner owner = {view->owner, view->base, view->base + view->base_length};
        uintptr_t end = view->address + view->length;
        md_run next = {.view = view, .start = whole ? owner.start : view->address,
                       .end = whole ? owner.end : end, .owner = owner};
        md_run *run = runs + made - !!made;
        if (rights(registration, view, &next.access))
            return -1;
        if (made && joins(registration, domain, run, &next)) {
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
