// The static program's malloc. Zig's keeps free lists for each core, and looks in only two before
// it takes more memory, so it keeps growing under a server's many short threads.
// aligned_alloc and its kin are still Zig's, and must not be used beside these.
#ifdef SKD_OWN_HEAP
#include <errno.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// A slot's size is a power of two, up to half a slab. Anything larger is a mapping of its own.
enum { SMALLEST = 32, CLASS_COUNT = 11, LARGEST = SMALLEST << (CLASS_COUNT - 1) };
enum { SLAB = 2 * LARGEST };

typedef struct Slot {
  size_t size;  // with this header
  struct Slot *next_free;
  max_align_t memory[];
} Slot;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct SizeClass {
  Slot *free;
  char *unused, *end;
} classes[CLASS_COUNT];

static Slot *slot_of(void *memory) { return (Slot *)memory - 1; }

static struct SizeClass *class_of(size_t size) { return &classes[__builtin_ctzl(size / SMALLEST)]; }

static void *map_pages(size_t size) {
  void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? NULL : pages;
}

static Slot *take_small(size_t size) {
  struct SizeClass *kind = class_of(size);
  pthread_mutex_lock(&lock);
  Slot *slot = kind->free;
  if (slot) {
    kind->free = slot->next_free;
  } else {
    if (kind->unused == kind->end && (slot = map_pages(SLAB))) {
      kind->unused = (char *)slot;
      kind->end = kind->unused + SLAB;
    }
    if (kind->unused != kind->end) {
      slot = (Slot *)kind->unused;
      kind->unused += size;
    }
  }
  pthread_mutex_unlock(&lock);
  return slot;
}

static void *take(size_t wanted) {
  if (wanted > PTRDIFF_MAX) return errno = ENOMEM, NULL;
  size_t needed = wanted + sizeof(Slot), size = needed > LARGEST ? needed : SMALLEST;
  while (size < needed) size *= 2;
  Slot *slot = size > LARGEST ? map_pages(size) : take_small(size);
  if (!slot) return NULL;
  slot->size = size;
  return slot->memory;
}

void *malloc(size_t size) { return take(size); }

void *calloc(size_t count, size_t size) {
  if (__builtin_mul_overflow(count, size, &size)) return errno = ENOMEM, NULL;
  void *memory = take(size);
  return memory && slot_of(memory)->size <= LARGEST ? memset(memory, 0, size) : memory;
}

void free(void *memory) {
  if (!memory) return;
  Slot *slot = slot_of(memory);
  if (slot->size > LARGEST) {
    munmap(slot, slot->size);
    return;
  }
  struct SizeClass *kind = class_of(slot->size);
  pthread_mutex_lock(&lock);
  slot->next_free = kind->free;
  kind->free = slot;
  pthread_mutex_unlock(&lock);
}

void *realloc(void *memory, size_t size) {
  if (!memory) return take(size);
  Slot *slot = slot_of(memory);
  size_t room = slot->size - sizeof(Slot);
  if (size <= room) return memory;
  if (slot->size > LARGEST && size <= PTRDIFF_MAX) {
    slot = mremap(slot, slot->size, size + sizeof(Slot), MREMAP_MAYMOVE);
    if (slot == MAP_FAILED) return NULL;
    slot->size = size + sizeof(Slot);
    return slot->memory;
  }
  void *larger = take(size);
  if (!larger) return NULL;
  memcpy(larger, memory, room);
  free(memory);
  return larger;
}
#endif
