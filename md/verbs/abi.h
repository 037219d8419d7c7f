/* The structures that libibverbs fills in, with names for the fields that the shim reads. */
#pragma once
#include <stdint.h>

typedef struct {
    uint64_t before[10];
    uint64_t max_mr_size;
    uint8_t between[139];
    uint8_t phys_port_cnt;
} md_ibv_device_attr;

typedef struct {
    int state;
    uint8_t after[124]; /* more than any release writes */
} md_ibv_port_attr;

enum { MD_IBV_PORT_ACTIVE = 4 };
