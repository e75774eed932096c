// Loads the freestanding shared object that holds a module's kernels. It imports nothing, so its
// only relocations are those that add the load address.
#include <elf.h>
#include <errno.h>
#include <sys/mman.h>

#include "hal/cpu/cpu.h"
#include "os/pages.h"

#if defined(__x86_64__)
enum { MACHINE = EM_X86_64, RELATIVE = R_X86_64_RELATIVE };
#elif defined(__i386__)
enum { MACHINE = EM_386, RELATIVE = R_386_RELATIVE };
#elif defined(__aarch64__)
enum { MACHINE = EM_AARCH64, RELATIVE = R_AARCH64_RELATIVE };
#else
enum { MACHINE = EM_ARM, RELATIVE = R_ARM_RELATIVE };
#endif

#ifdef __LP64__
#define ELF(name) Elf64_##name
#define RELOCATION_TYPE ELF64_R_TYPE
typedef Elf64_Rela Relocation;
enum { RELOCATIONS = DT_RELA, RELOCATIONS_SIZE = DT_RELASZ };
#else
#define ELF(name) Elf32_##name
#define RELOCATION_TYPE ELF32_R_TYPE
typedef Elf32_Rel Relocation;
enum { RELOCATIONS = DT_REL, RELOCATIONS_SIZE = DT_RELSZ };
#endif

enum { LARGEST_IMAGE = 1 << 30 };

// Copies item `index` of an array, which need not be aligned.
#define READ_ITEM(item, array, index)                                                      \
  memcpy(&(item), slice(trap, array, (uint64_t)(index) * sizeof(item), sizeof(item)).data, \
         sizeof(item))

static size_t segment_count(Bytes segments) { return segments.size / sizeof(ELF(Phdr)); }

static ELF(Phdr) segment_at(Trap *trap, Bytes segments, size_t index) {
  ELF(Phdr) segment;
  READ_ITEM(segment, segments, index);
  return segment;
}

static Bytes map_image(Trap *trap, Bytes segments) {
  size_t size = 1;
  for (size_t i = 0; i < segment_count(segments); i++) {
    ELF(Phdr) segment = segment_at(trap, segments, i);
    if (segment.p_type != PT_LOAD) continue;
    if (segment.p_vaddr > LARGEST_IMAGE || segment.p_memsz > LARGEST_IMAGE)
      damaged(trap, "its code is too large");
    if (segment.p_vaddr + segment.p_memsz > size) size = segment.p_vaddr + segment.p_memsz;
  }
  Bytes memory = {map_pages(size), size};
  if (!memory.data) fail(trap, SKD_NO_MEMORY, "out of memory: cannot load the module's code");
  return memory;
}

static void copy_segments(Trap *trap, Bytes memory, Bytes file, Bytes segments) {
  for (size_t i = 0; i < segment_count(segments); i++) {
    ELF(Phdr) segment = segment_at(trap, segments, i);
    if (segment.p_type != PT_LOAD) continue;
    Bytes source = slice(trap, file, segment.p_offset, segment.p_filesz);
    memcpy((void *)slice(trap, memory, segment.p_vaddr, source.size).data, source.data,
           source.size);
  }
}

static Bytes dynamic_section(Trap *trap, Bytes memory, Bytes segments) {
  for (size_t i = 0; i < segment_count(segments); i++) {
    ELF(Phdr) segment = segment_at(trap, segments, i);
    if (segment.p_type == PT_DYNAMIC) return slice(trap, memory, segment.p_vaddr, segment.p_filesz);
  }
  damaged(trap, "its code has no dynamic section");
}

static uint64_t dynamic_value(Trap *trap, Bytes dynamic, int tag) {
  ELF(Dyn) entry;
  for (size_t i = 0; i < dynamic.size / sizeof entry; i++) {
    READ_ITEM(entry, dynamic, i);
    if (entry.d_tag == tag) return entry.d_un.d_val;
  }
  return 0;
}

static void relocate(Trap *trap, Bytes memory, Bytes dynamic) {
  Bytes relocations = slice(trap, memory, dynamic_value(trap, dynamic, RELOCATIONS),
                            dynamic_value(trap, dynamic, RELOCATIONS_SIZE));
  Relocation relocation;
  for (size_t i = 0; i < relocations.size / sizeof relocation; i++) {
    READ_ITEM(relocation, relocations, i);
    unsigned type = (unsigned)RELOCATION_TYPE(relocation.r_info);
    if (type != RELATIVE)
      fail(trap, SKD_UNSUPPORTED, "the module's code has relocation %u, which this runner lacks",
           type);
    Bytes target = slice(trap, memory, relocation.r_offset, sizeof(uintptr_t));
#ifdef __LP64__
    uintptr_t address = (uintptr_t)memory.data + (uintptr_t)relocation.r_addend;
#else
    uintptr_t address = (uintptr_t)memory.data + (uintptr_t)read_uint(trap, target, 0, target.size);
#endif
    memcpy((void *)target.data, &address, sizeof address);
  }
}

static const void *find_entry(Trap *trap, Bytes memory, Bytes dynamic, const char *wanted) {
  Bytes symbols = slice_from(trap, memory, dynamic_value(trap, dynamic, DT_SYMTAB));
  Bytes names = slice(trap, memory, dynamic_value(trap, dynamic, DT_STRTAB),
                      dynamic_value(trap, dynamic, DT_STRSZ));
  uint64_t count =
      read_uint(trap, slice_from(trap, memory, dynamic_value(trap, dynamic, DT_HASH)), 4, 4);
  const void *entry = NULL;
  ELF(Sym) symbol;
  for (uint64_t i = 1; i < count; i++) {
    READ_ITEM(symbol, symbols, i);
    Bytes name = slice_from(trap, names, symbol.st_name);
    name.size = strnlen((const char *)name.data, name.size);
    if (symbol.st_shndx == SHN_UNDEF)
      fail(trap, SKD_UNSUPPORTED, "the module's code calls %.*s, which this runner lacks",
           TEXT(name));
    if (equals(name, wanted)) entry = slice(trap, memory, symbol.st_value, 1).data;
  }
  if (!entry) damaged(trap, "its code has no entry point");
  return entry;
}

// Everything becomes read-only, and pages of code executable too.
static void protect(Trap *trap, Bytes memory, Bytes segments) {
  size_t page = page_size();
  char *base = (char *)memory.data;
  mprotect(base, memory.size, PROT_READ);
  for (size_t i = 0; i < segment_count(segments); i++) {
    ELF(Phdr) segment = segment_at(trap, segments, i);
    if (segment.p_type != PT_LOAD || !(segment.p_flags & PF_X)) continue;
    char *start = base + segment.p_vaddr / page * page;
    char *end = base + segment.p_vaddr + segment.p_memsz;
    if (mprotect(start, (size_t)(end - start), PROT_READ | PROT_EXEC) != 0)
      fail(trap, SKD_UNSUPPORTED, "cannot make the module's code executable: %s", strerror(errno));
    __builtin___clear_cache(start, end);
  }
}

void load_elf(Trap *trap, Image *image, Bytes file, const char *entry_name) {
  ELF(Ehdr) header;
  READ_ITEM(header, file, 0);
  if (memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_machine != MACHINE)
    damaged(trap, "its code is not an ELF file for " ARCHITECTURE);
  Bytes segments = slice(trap, file, header.e_phoff, header.e_phnum * sizeof(ELF(Phdr)));
  Bytes memory = image->memory = map_image(trap, segments);
  copy_segments(trap, memory, file, segments);
  Bytes dynamic = dynamic_section(trap, memory, segments);
  relocate(trap, memory, dynamic);
  image->entry = find_entry(trap, memory, dynamic, entry_name);
  protect(trap, memory, segments);
}
