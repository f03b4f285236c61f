/* Shares work among rails so that they all finish together.
 *
 * Each rail's rate is measured in each direction, from the work that it finishes. One that has not
 * been measured is taken to be as fast as the best, but is trusted with only twice what it has
 * shown. One that is too slow to help gets nothing, but for such a trial now and then.
 */
#include "protocol.h"

#include <math.h>

enum {
    SMALLEST_SHARE = 64 << 10,
    SMALLEST_SAMPLE = 16 << 10, /* less tells the latency, and not the rate */
    WORTH_A_TRIAL = 1 << 20,
};

#define STEP_NS 100000.0 /* work that takes less is not worth a second rail's wake-up */
#define MEMORY_NS UINT64_C(50000000)
#define TRIAL_INTERVAL_NS UINT64_C(5000000000)

/* In bytes a nanosecond. */
static double rate_of(const struct pace *pace, double otherwise)
{
    return pace->nanoseconds ? (double)pace->bytes / pace->nanoseconds : otherwise;
}

static bool shares_work(const struct rail *rail)
{
    return rail->m->rails_up > 1;
}

uint64_t pace_step(const struct rail *rail, enum direction direction)
{
    if (!shares_work(rail))
        return UINT64_MAX;
    return larger(SMALLEST_SHARE, rate_of(&rail->pace[direction], 0) * STEP_NS);
}

bool pace_is_brief(const struct rail *rail, enum direction direction, uint64_t bytes)
{
    return rail->pace[direction].queued + bytes <= pace_step(rail, direction);
}

void pace_begin(struct rail *rail, enum direction direction, uint64_t bytes)
{
    struct pace *pace = &rail->pace[direction];

    if (!pace->queued)
        pace->since = shares_work(rail) ? rail->m->host->now() : 0;
    pace->queued += bytes;
}

void pace_end(struct rail *rail, enum direction direction, uint64_t bytes, bool moved)
{
    struct pace *pace = &rail->pace[direction];
    uint64_t now = shares_work(rail) ? rail->m->host->now() : 0;

    if (moved && now && pace->since && bytes >= SMALLEST_SAMPLE) {
        unsigned fading = pace->nanoseconds > MEMORY_NS;

        pace->bytes = (pace->bytes >> fading) + bytes;
        pace->nanoseconds = (pace->nanoseconds >> fading) + now - pace->since;
    }
    pace->queued -= bytes;
    pace->since = now;
}

static void forget_if_idle(struct rail *rail, enum direction direction)
{
    struct pace *pace = &rail->pace[direction];

    if (!pace->queued && rail->m->host->now() - pace->since > TRIAL_INTERVAL_NS)
        pace->bytes = pace->nanoseconds = 0;
}

/* How much more the rail may be given. */
static uint64_t trust(const struct pace *pace)
{
    uint64_t most = 2 * (pace->bytes + SMALLEST_SHARE);

    return most > pace->queued ? most - pace->queued : 0;
}

/* A part of its due, until that is down to a step. */
static uint64_t share_of(const struct rail *rail, enum direction direction, enum portion portion,
                         uint64_t due, uint64_t left)
{
    uint64_t share = larger(due / portion, smaller(due, pace_step(rail, direction)));

    share = larger(smaller(share, trust(&rail->pace[direction])), SMALLEST_SHARE);
    return share + SMALLEST_SAMPLE > left ? left : share;
}

struct rail *pace_choose(const struct candidate *candidates, unsigned count,
                         enum direction direction, enum portion portion, uint64_t left,
                         uint64_t *share)
{
    double fastest = 0, all_rates = 0, backlog = left, least = smaller(left, SMALLEST_SHARE);

    *share = left;
    if (count <= 1)
        return count && candidates->has_room ? candidates->rail : NULL;
    for (unsigned i = 0; i < count; i++) {
        if (left >= WORTH_A_TRIAL)
            forget_if_idle(candidates[i].rail, direction);
        double rate = rate_of(&candidates[i].rail->pace[direction], 0);
        fastest = rate > fastest ? rate : fastest;
    }
    fastest = fastest ? fastest : 1;
    for (unsigned i = 0; i < count; i++) {
        all_rates += rate_of(&candidates[i].rail->pace[direction], fastest);
        backlog += candidates[i].rail->pace[direction].queued;
    }
    /* A rail may take the least share if it would be through with that by the time that all are;
     * or if no other would be sooner. Of those that may and can, the soonest does. */
    double deadline = backlog / all_rates, soonest = INFINITY, soonest_able = INFINITY;
    struct rail *chosen = NULL;
    for (unsigned i = 0; i < count; i++) {
        const struct pace *pace = &candidates[i].rail->pace[direction];
        double through = (pace->queued + least) / rate_of(pace, fastest);

        soonest = through < soonest ? through : soonest;
        if (candidates[i].has_room && trust(pace) && through < soonest_able) {
            soonest_able = through;
            chosen = candidates[i].rail;
        }
    }
    if (!chosen || (soonest_able > deadline && soonest_able > soonest))
        return NULL;
    double due =
        deadline * rate_of(&chosen->pace[direction], fastest) - chosen->pace[direction].queued;
    *share = share_of(chosen, direction, portion, due > 0 ? due : 0, left);
    return chosen;
}
