/* See exports.h. */
#define _GNU_SOURCE
#include "exports.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>

struct exports {
    atomic_int references;
    pthread_mutex_t lock;
    void *tree;
};

struct export {
    uint64_t id;
    struct region *region;
    uint32_t access;
    bool withdrawn;
    void *questions; /* a tree, by the asker's name */
};

struct question {
    uint64_t name;
    struct export *export;
    LIST_ENTRY(question) link;
};

int compare_ids(const void *one, const void *other)
{
    uint64_t first = *(const uint64_t *)one, second = *(const uint64_t *)other;

    return (first > second) - (first < second);
}

static void *find(void *const *tree, uint64_t id)
{
    void **node = tfind(&id, tree, compare_ids);

    return node ? *node : NULL;
}

struct exports *exports_create(void)
{
    struct exports *exports = malloc(sizeof *exports);

    if (exports)
        *exports = (struct exports){.references = 1, .lock = PTHREAD_MUTEX_INITIALIZER};
    return exports;
}

static void free_export(void *export)
{
    region_put(((struct export *)export)->region);
    free(export);
}

void exports_put(struct exports *exports)
{
    if (!--exports->references) {
        tdestroy(exports->tree, free_export);
        free(exports);
    }
}

bool exports_add(struct exports *exports, uint64_t id, struct region *region, uint32_t access)
{
    struct export *export = malloc(sizeof *export);

    if (!export)
        return false;
    *export = (struct export){.id = id, .region = region_get(region), .access = access};
    pthread_mutex_lock(&exports->lock);
    bool added = tsearch(export, &exports->tree, compare_ids) != NULL;
    pthread_mutex_unlock(&exports->lock);
    if (!added)
        free_export(export);
    return added;
}

static void forget(struct question *question)
{
    tdelete(question, &question->export->questions, compare_ids);
    LIST_REMOVE(question, link);
    free(question);
}

uint64_t exports_withdraw(struct exports *exports, uint64_t id)
{
    uint64_t name = 0;

    pthread_mutex_lock(&exports->lock);
    struct export *export = find(&exports->tree, id);
    if (export && export->questions) {
        struct question *any = *(struct question **)export->questions;

        export->withdrawn = true;
        name = any->name;
        forget(any);
    } else if (export) {
        tdelete(export, &exports->tree, compare_ids);
        free_export(export);
    }
    pthread_mutex_unlock(&exports->lock);
    return name;
}

void asker_join(struct asker *asker, struct exports *exports, uint64_t name)
{
    exports->references++;
    *asker = (struct asker){.exports = exports, .name = name};
}

void asker_leave(struct asker *asker)
{
    if (!asker->exports)
        return;
    pthread_mutex_lock(&asker->exports->lock);
    while (!LIST_EMPTY(&asker->questions))
        forget(LIST_FIRST(&asker->questions));
    pthread_mutex_unlock(&asker->exports->lock);
    exports_put(asker->exports);
    asker->exports = NULL;
}

/* False if there is no memory. */
static bool note_question(struct asker *asker, struct export *export)
{
    if (find(&export->questions, asker->name))
        return true;
    struct question *question = malloc(sizeof *question);
    if (question)
        *question = (struct question){.name = asker->name, .export = export};
    if (!question || !tsearch(question, &export->questions, compare_ids)) {
        free(question);
        return false;
    }
    LIST_INSERT_HEAD(&asker->questions, question, link);
    return true;
}

static struct answer describe(const struct export *export, const struct key *key)
{
    struct answer answer = {.live = true,
                            .reachable = key != NULL,
                            .access = export->access,
                            .place = export->region->place,
                            .length = export->region->length};

    if (key) {
        answer.address = key->address;
        answer.rkey = key->rkey;
        answer.witness = key->witness;
    }
    return answer;
}

struct answer asker_look_up(struct asker *asker, uint64_t id, uint32_t device)
{
    struct answer answer = {0};

    if (!asker->exports)
        return answer;
    pthread_mutex_lock(&asker->exports->lock);
    struct export *export = find(&asker->exports->tree, id);
    if (export && !export->withdrawn) {
        /* A key goes only to one who will hear of its end. */
        bool noted = note_question(asker, export);

        answer = describe(export, noted ? region_key(export->region, device, 0) : NULL);
    }
    pthread_mutex_unlock(&asker->exports->lock);
    return answer;
}
