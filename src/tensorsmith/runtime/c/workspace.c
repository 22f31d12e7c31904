/* Working memory. Each call borrows a workspace, and finds it warm from the call before.
 *
 * Nothing here takes a lock, so a child forked in the middle of a call finds none held.
 */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

TSWorkspace* ts_borrow_workspace(TSInstance* instance) {
  for (TSWorkspace* idle = atomic_load(&instance->workspaces); idle; idle = idle->next) {
    if (!atomic_exchange(&idle->borrowed, true)) return idle;
  }
  size_t bytes = sizeof(TSWorkspace) + (size_t)instance->threads * sizeof(TSContext);
  TSWorkspace* fresh = ts_allocate_aligned(bytes);
  if (!fresh) return NULL;
  memset(fresh, 0, bytes);
  fresh->instance = instance;
  atomic_init(&fresh->borrowed, true);
  for (int32_t i = 0; i < instance->threads; ++i) fresh->contexts[i].workspace = fresh;
  fresh->next = atomic_load(&instance->workspaces);
  while (!atomic_compare_exchange_weak(&instance->workspaces, &fresh->next, fresh)) {
  }
  return fresh;
}

/* A large block goes once a few calls in a row have left most of it unused. */
enum { LARGE_BLOCK = 1 << 20, IDLE_CALLS = 3 };

static bool keeps_large(TSBlocks* blocks) {
  bool keeps = false;
  for (TSBlock* block = blocks->items; block && block < blocks->items + blocks->count; ++block) {
    if (block->bytes < LARGE_BLOCK) continue;
    block->idle = block->asked < block->bytes / 4 ? block->idle + 1 : 0;
    block->asked = 0;
    if (block->idle == IDLE_CALLS) {
      ts_free_aligned(block->memory);
      *block = (TSBlock){0};
    }
    keeps |= block->bytes > 0;
  }
  return keeps;
}

void ts_return_workspace(TSWorkspace* workspace) {
  if (atomic_load_explicit(&workspace->is_large, memory_order_relaxed)) {
    bool keeps = false;
    for (int32_t i = 0; i < workspace->instance->threads; ++i) {
      keeps |= keeps_large(&workspace->contexts[i].pushed);
      keeps |= keeps_large(&workspace->contexts[i].reserved);
    }
    atomic_store(&workspace->is_large, keeps);
  }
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

static void free_blocks(const TSBlocks* blocks) {
  for (int32_t i = 0; i < blocks->count; ++i) ts_free_aligned(blocks->items[i].memory);
  free(blocks->items);
}

void ts_free_workspaces(TSInstance* instance) {
  TSWorkspace* workspace = atomic_exchange(&instance->workspaces, NULL);
  while (workspace) {
    TSWorkspace* next = workspace->next;
    /* One still borrowed belongs to a thread that a fork left behind, in any state. */
    if (!atomic_load(&workspace->borrowed)) {
      for (int32_t i = 0; i < instance->threads; ++i) {
        free_blocks(&workspace->contexts[i].pushed);
        free_blocks(&workspace->contexts[i].reserved);
      }
      ts_free_aligned(workspace);
    }
    workspace = next;
  }
}

bool ts_add_blocks(TSBlocks* blocks, int32_t index) {
  int32_t count = 2 * index + 8;
  TSBlock* items = realloc(blocks->items, (size_t)count * sizeof *items);
  if (!items) return false;
  memset(items + blocks->count, 0, (size_t)(count - blocks->count) * sizeof *items);
  *blocks = (TSBlocks){items, count};
  return true;
}

static bool grow_block(TSBlock* block, size_t bytes, size_t kept) {
  kept = kept < block->bytes ? kept : block->bytes;
  if (!kept) {
    ts_free_aligned(block->memory);
    *block = (TSBlock){0};
  }
  /* A block that keeps its contents is being appended to, and doubling keeps that linear. */
  if (bytes < 2 * block->bytes) bytes = 2 * block->bytes;
  void* memory = ts_allocate_aligned(bytes);
  if (!memory) return false;
  if (kept) memcpy(memory, block->memory, kept);
  ts_free_aligned(block->memory);
  *block = (TSBlock){memory, bytes};
  return true;
}

TS_INLINE void* block_of(TSContext* context, TSBlocks* blocks, int32_t index, int64_t bytes,
                         int64_t kept) {
  bool possible = bytes >= 0 && (uint64_t)bytes <= (uint64_t)PTRDIFF_MAX;
  if (possible && (index < blocks->count || ts_add_blocks(blocks, index))) {
    TSBlock* block = &blocks->items[index];
    bool fits = block->memory && block->bytes >= (size_t)bytes;
    if (fits || grow_block(block, (size_t)bytes, (size_t)kept)) {
      if (!fits && block->bytes >= LARGE_BLOCK) atomic_store(&context->workspace->is_large, true);
      if (block->asked < (size_t)bytes) block->asked = (size_t)bytes;
      return block->memory;
    }
  }
  ts_raise(&context->error, "MemoryError", "cannot allocate %lld bytes of working memory",
           (long long)bytes);
  return NULL;
}

void* ts_reserve(TSContext* context, int64_t slot, int64_t bytes, int64_t kept) {
  return block_of(context, &context->reserved, (int32_t)slot, bytes, kept);
}

void* ts_push(TSContext* context, int64_t bytes) {
  void* memory = block_of(context, &context->pushed, context->depth, bytes, 0);
  context->depth += memory != NULL;
  return memory;
}

/* Taking `memory` keeps the C compiler from moving its last uses past the block's reuse. */
void ts_pop(TSContext* context, void* memory) {
  (void)memory;
  --context->depth;
}
