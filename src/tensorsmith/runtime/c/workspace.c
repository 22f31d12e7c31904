/* Working memory. Each call borrows a workspace, and finds it warm from the call before.
 *
 * Nothing here takes a lock, so a child forked in the middle of a call finds none held.
 */
#define _POSIX_C_SOURCE 200809L
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

void* ts_allocate_aligned(size_t bytes) {
  void* memory;
  return posix_memalign(&memory, TS_CACHE_LINE, bytes ? bytes : 1) ? NULL : memory;
}

TSWorkspace* ts_borrow_workspace(TSInstance* instance) {
  for (TSWorkspace* idle = atomic_load(&instance->workspaces); idle; idle = idle->next) {
    if (!atomic_exchange_explicit(&idle->borrowed, true, memory_order_acquire)) return idle;
  }
  size_t bytes = sizeof(TSWorkspace) + (size_t)instance->threads * sizeof(TSContext);
  TSWorkspace* fresh = ts_allocate_aligned(bytes);
  if (!fresh) return NULL;
  memset(fresh, 0, bytes);
  fresh->instance = instance;
  atomic_init(&fresh->borrowed, true);
  for (int32_t i = 0; i < instance->threads; ++i) fresh->contexts[i].workspace = fresh;
  fresh->next = atomic_load(&instance->workspaces);
  while (!atomic_compare_exchange_weak(&instance->workspaces, &fresh->next, fresh)) {}
  return fresh;
}

void ts_return_workspace(TSWorkspace* workspace) {
  workspace->contexts[0].depth = 0;
  workspace->pool = NULL;
  atomic_store_explicit(&workspace->borrowed, false, memory_order_release);
}

bool ts_workspaces_idle(const TSInstance* instance) {
  for (TSWorkspace* one = atomic_load(&instance->workspaces); one; one = one->next) {
    if (atomic_load(&one->borrowed)) return false;
  }
  return true;
}

void ts_free_workspaces(TSInstance* instance) {
  TSWorkspace* workspace = atomic_exchange(&instance->workspaces, NULL);
  while (workspace) {
    TSWorkspace* next = workspace->next;
    /* One still borrowed belongs to a thread that a fork left behind, in any state. */
    if (!atomic_load(&workspace->borrowed)) {
      for (int32_t i = 0; i < instance->threads; ++i) {
        TSContext* context = &workspace->contexts[i];
        for (int32_t depth = 0; depth < context->capacity; ++depth) {
          free(context->blocks[depth].memory);
        }
        free(context->blocks);
      }
      free(workspace);
    }
    workspace = next;
  }
}

static bool add_depths(TSContext* context) {
  int32_t capacity = 2 * context->capacity + 8;
  TSBlock* blocks = realloc(context->blocks, (size_t)capacity * sizeof *blocks);
  if (!blocks) return false;
  memset(blocks + context->capacity, 0, (size_t)(capacity - context->capacity) * sizeof *blocks);
  context->blocks = blocks;
  context->capacity = capacity;
  return true;
}

void* ts_push(TSContext* context, int64_t bytes) {
  bool possible = bytes >= 0 && (uint64_t)bytes <= (uint64_t)PTRDIFF_MAX;
  if (possible && (context->depth < context->capacity || add_depths(context))) {
    TSBlock* block = &context->blocks[context->depth];
    if (!block->memory || block->bytes < (size_t)bytes) {
      free(block->memory);
      *block = (TSBlock){ts_allocate_aligned((size_t)bytes), (size_t)bytes};
    }
    if (block->memory) {
      ++context->depth;
      return block->memory;
    }
  }
  ts_raise(&context->error, "MemoryError", "cannot allocate %lld bytes of working memory",
           (long long)bytes);
  return NULL;
}

/* Taking `memory` keeps the C compiler from moving its last uses past the block's reuse. */
void ts_pop(TSContext* context, void* memory) {
  (void)memory;
  --context->depth;
}
