/* Shared by the C files of the kernel backend. */
#pragma once

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "abi.h"
#include "calls.h"

/* Takes the lock and returns 0, or returns why the object cannot be used. */
int guard_enter(struct kernel_guard *guard);
void guard_leave(struct kernel_guard *guard);
