/* The copy workers, and every mover that this processor can run. */
#include "stress.h"

#include "copy/host.h"

#include <string.h>

enum { PIECES = 64, PIECE = 512, MARGIN = 64 };

void stress_movers(void)
{
    for (md_mover *const *move = md_movers(); *move; move++)
        for (int round = 0; round < 2000; round++) {
            size_t length = random_below(round % 2 ? 600 : 5000);
            size_t from = random_below(MARGIN), to = random_below(MARGIN);
            /* The source ends where its block does, so that reading past it is reported. */
            unsigned char *source = malloc(from + length + !length);
            unsigned char *target = calloc(1, to + length + MARGIN);
            CHECK(source && target);
            for (size_t i = 0; i < length; i++)
                source[from + i] = (unsigned char)(1 + i % 251);
            (*move)(target + to, source + from, length);
            CHECK(!memcmp(target + to, source + from, length));
            for (size_t i = 0; i < MARGIN; i++)
                CHECK(!target[to + length + i] && (i >= to || !target[i]));
            free(source);
            free(target);
        }
}

typedef struct {
    atomic_uint next;
    unsigned char done[PIECES][PIECE];
} job;

static void take_pieces(void *argument)
{
    job *work = argument;
    for (unsigned piece; (piece = work->next++) < PIECES;)
        for (int i = 0; i < PIECE; i++)
            work->done[piece][i]++;
}

static void hand_out_jobs(void)
{
    for (int round = 0; round < 300; round++) {
        if (!md_workers_take(round % 2))
            continue;
        job *work = calloc(1, sizeof *work);
        CHECK(work);
        md_workers_run(take_pieces, work, 1 + (unsigned)random_below(8));
        md_workers_return();
        for (int piece = 0; piece < PIECES; piece++)
            CHECK(work->done[piece][0] == 1 && work->done[piece][PIECE - 1] == 1);
        free(work);
    }
}

void stress_workers(void)
{
    md_thread_limit = 8;
    in_threads(hand_out_jobs);
}
