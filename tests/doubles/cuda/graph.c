/* Graphs of the work that one stream captured, their replay, and the user objects that they own. */
#include "sim.h"

struct object {
    struct object *next;
    void (*destroy)(void *);
    void *argument;
};
/* An executable graph is its graph with one more reference. So is a launch, until it has run. */
struct graph {
    struct range key;
    uint64_t nodes;
    int references;
    struct work *first, **end;
    struct object *objects;
};

static struct table graphs;

struct graph *graph_new(void)
{
    struct graph *graph = handle_new(&graphs, sizeof *graph);
    graph->references = 1;
    graph->end = &graph->first;
    return graph;
}

void graph_add(struct graph *graph, struct work *work)
{
    graph->nodes++;
    *graph->end = work;
    graph->end = &work->next;
}

void graph_release(struct graph *graph)
{
    if (--graph->references)
        return;
    for (struct work *work; (work = graph->first); free(work))
        graph->first = work->next;
    for (struct object *object; (object = graph->objects); free(object)) {
        graph->objects = object->next;
        object->destroy(object->argument);
    }
    table_remove(&graphs, &graph->key);
    free(graph);
}

#define ENTER_GRAPH(graph)                                                                         \
    ENTER(NEED_INIT);                                                                              \
    REQUIRE(handle_find(&graphs, graph), INVALID_VALUE)

EXPORT cuGraphGetNodes(struct graph *graph, void **nodes, size_t *count)
{
    ENTER_GRAPH(graph);
    REQUIRE(!nodes, NOT_SUPPORTED);
    *count = graph->nodes;
    return OK;
}

EXPORT cuGraphDestroy(struct graph *graph)
{
    ENTER_GRAPH(graph);
    graph_release(graph);
    return OK;
}

EXPORT cuGraphInstantiateWithFlags(struct graph **executable, struct graph *graph, uint64_t flags)
{
    ENTER_GRAPH(graph);
    REQUIRE(!flags, NOT_SUPPORTED);
    (*executable = graph)->references++;
    return OK;
}

EXPORT cuGraphExecDestroy(struct graph *executable) { return cuGraphDestroy(executable); }

static int end_launch(struct work *work)
{
    graph_release(work->data);
    return OK;
}

EXPORT cuGraphLaunch(struct graph *graph, void *handle)
{
    ENTER_GRAPH(graph);
    struct stream *stream;
    TRY(stream_find(&stream, handle));
    for (const struct work *node = graph->first; node; node = node->next) {
        struct work *work = work_new(NULL, node->payload_size);
        memcpy(work, node, sizeof *node + node->payload_size);
        work->next = NULL;
        TRY(submit(stream, work));
    }
    struct work *last = work_new(end_launch, 0);
    last->data = graph;
    graph->references++;
    return submit(stream, last);
}

EXPORT cuUserObjectCreate(struct object **object, void *argument, void (*destroy)(void *),
                          unsigned references, unsigned flags)
{
    ENTER(NEED_INIT);
    REQUIRE(references == 1 && flags == 1, NOT_SUPPORTED);
    *(*object = allocate(sizeof **object)) = (struct object){NULL, destroy, argument};
    return OK;
}

/* Only moving an object's one reference to the graph is simulated. */
EXPORT cuGraphRetainUserObject(struct graph *graph, struct object *object, unsigned count,
                               unsigned flags)
{
    ENTER_GRAPH(graph);
    REQUIRE(count == 1 && flags == 1, NOT_SUPPORTED);
    object->next = graph->objects;
    graph->objects = object;
    return OK;
}
