/* A sorted array of disjoint ranges. */
#include "sim.h"

size_t table_index(const struct table *table, uint64_t address)
{
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (end_of(table->items[middle]) <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void *table_find(const struct table *table, uint64_t address)
{
    size_t i = table_index(table, address);
    return i < table->count && table->items[i]->start <= address ? table->items[i] : NULL;
}

bool table_overlaps(const struct table *table, uint64_t start, uint64_t size)
{
    size_t i = table_index(table, start);
    return i < table->count && table->items[i]->start < start + size;
}

void table_add(struct table *table, struct range *range)
{
    if (table->count == table->capacity) {
        table->capacity = 2 * table->capacity + 16;
        table->items = realloc(table->items, table->capacity * sizeof range);
        if (!table->items)
            abort();
    }
    size_t i = table_index(table, range->start);
    memmove(table->items + i + 1, table->items + i, (table->count++ - i) * sizeof range);
    table->items[i] = range;
}

void table_remove(struct table *table, struct range *range)
{
    size_t i = table_index(table, range->start);
    memmove(table->items + i, table->items + i + 1, (--table->count - i) * sizeof range);
}

void *handle_new(struct table *table, size_t size)
{
    struct range *key = allocate(size);
    *key = (struct range){(uintptr_t)key, 1};
    table_add(table, key);
    return key;
}

void *handle_find(const struct table *table, const void *handle)
{
    return table_find(table, (uintptr_t)handle);
}
